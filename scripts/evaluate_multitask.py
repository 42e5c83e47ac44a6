"""Score a multi-task network on images that it has not seen: mIoU, RMSE, mErr, maxF, odsF and delta-m.

accelerate launch scripts/evaluate_multitask.py --weights RUN

accelerate launch scripts/evaluate_multitask.py --weights RUN --data LABELLED --single-task RUN_A RUN_B --json FILE
"""

import sys

from ssl_models.core.outputs import check_report
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.training import RunConfig
from ssl_models.dense.config import DenseEvaluationConfig
from ssl_models.training.command.running import run_command


def main(config: DenseEvaluationConfig) -> None:
    from ssl_models.core.distributed import on_main
    from ssl_models.dense.evaluation.job import evaluate
    from ssl_models.evaluation.report import report
    from ssl_models.methods.multitask.config import read_run_config
    from ssl_models.methods.multitask.loading import open_multitask_network
    from ssl_models.training.machine.hardware import make_accelerator

    check_report(config.json)
    accelerator = make_accelerator(RunConfig(), exact=True)
    network = open_multitask_network(config.weights)
    single_task_networks = {run: open_multitask_network(run, "--single-task") for run in config.single_task_runs}
    subject, scores = evaluate(config, accelerator, network, single_task_networks, read_run_config)
    on_main(lambda: report(subject, scores, config.json))


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(DenseEvaluationConfig, sys.argv[1:], __doc__), resumable=False)
