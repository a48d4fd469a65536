"""Fine-tunes distilgpt2 with and without compression, on the same batches and dropout."""

import argparse
import statistics

import torch
import transformers
from tqdm import tqdm

from benchmarks import harness, workloads

BATCH, HELD_OUT, WINDOW = 4, 32, 20


def train(args: argparse.Namespace, compress: bool) -> tuple[list[float], float]:
    """Returns each step's loss, and the loss on held-out text at the end."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(workloads.GPT).to(args.device).train()
    rows = workloads.text_rows(workloads.GPT).to(args.device)
    rows, held_out = rows[:-HELD_OUT], rows[-HELD_OUT:]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    saved, losses = harness.compression(args, enabled=compress), []
    for batch in tqdm(torch.randint(len(rows), (args.steps, BATCH))):
        with saved:
            loss = model(rows[batch], labels=rows[batch], use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    with torch.no_grad():
        return losses, statistics.mean(
            model(x, labels=x).loss.item() for x in held_out.split(BATCH)
        )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=60)
    harness.add_compression(parser)
    args = parser.parse_args()
    rows, exact = harness.Rows("finetune", args), train(args, compress=False)
    for method, (losses, held_out) in (("exact", exact), ("compressed", train(args, True))):
        means = [statistics.mean(losses[i : i + WINDOW]) for i in range(0, args.steps, WINDOW)]
        rows.add(
            method=method, model=workloads.GPT, steps=args.steps, held_out_loss=held_out,
            mean_losses=[round(mean, 4) for mean in means],
            largest_gap=max(abs(a - b) for a, b in zip(losses, exact[0], strict=True)),
            **({} if method == "exact" else harness.setting(args)),
        )  # fmt: skip


if __name__ == "__main__":
    main()
