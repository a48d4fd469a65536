"""All three methods on a folder of images: prune, convert, and train with compressed activations.

Writes the frozen model, and a plot of its plan.
"""

import slimtorch
import torch

from examples.photos import DEVICE, accuracy, arguments, prepare


def main() -> None:
    args = arguments(__doc__, macs=0.75, out="converted")
    model, batches, held_out = prepare(args)
    example = (torch.randn(1, 3, args.size, args.size, device=DEVICE),)

    pruner = slimtorch.FilterPruner(model, example, macs=args.macs, patience=0)
    pruner.step()
    slim = pruner.finalize()
    slimtorch.fine_tune(slim, None, batches, args.epochs, lr=0.001)
    print(f"pruned, held-out accuracy: {accuracy(slim, held_out):.1%}")

    print(plan := slimtorch.plan(slim, example))
    light, compression = slimtorch.convert(slim, example), slimtorch.compress_activations()
    slimtorch.fine_tune(light, slim, batches, args.epochs, context=compression)
    print(f"saved activations: {compression.report().ratio:.1f}x less")

    frozen = slimtorch.freeze(light)
    print(f"converted, held-out accuracy: {accuracy(frozen, held_out):.1%}")
    slimtorch.save(frozen, args.out / "model.safetensors")
    plan.plot(args.out / "plan.png")
    print(f"wrote model.safetensors and plan.png to {args.out}")


if __name__ == "__main__":
    main()
