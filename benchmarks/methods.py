"""Every method on the same splits, at the shared settings."""

from cifar_protocol import arguments, run_method
from fewdistill.methods import SHIPPED
from fewdistill.scoreboard import as_table, read_scores

WITH_THREE_SEEDS = ("scratch", "finetune", "kd", "l2tww", "ensemble", "ensemble_uniform")


def main() -> None:
    options = arguments(__doc__)
    for seed in range(3):
        for method in WITH_THREE_SEEDS if seed else SHIPPED:
            run_method(options.cifar, options.out, seed, method)
    run_method(options.cifar, options.out, 0, "ensemble", hypergradient="exact")
    print(as_table(read_scores(options.out / "comparison")))


if __name__ == "__main__":
    main()
