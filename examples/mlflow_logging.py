"""Log a run's settings, metrics and directory to MLflow, through a callback.

pip install mlflow
python examples/mlflow_logging.py
mlflow ui --backend-store-uri sqlite:///mlflow.db
"""

import tempfile

import mlflow

import foresail


class MLflowLogger(foresail.Callback):
    def on_start(self, context):
        mlflow.log_params(context.config.to_json()["settings"])

    def on_metrics(self, context, metrics):
        mlflow.log_metrics(metrics, step=metrics["step"])


def train_with_mlflow(agent, env, steps, tracking_uri="sqlite:///mlflow.db"):
    """Return the id of the MLflow run."""
    mlflow.set_tracking_uri(tracking_uri)
    with mlflow.start_run() as tracked, tempfile.TemporaryDirectory() as directory:
        run = foresail.train(agent, env, steps, callback=MLflowLogger())
        mlflow.log_artifacts(str(run.save(directory)), "run")
    return tracked.info.run_id


if __name__ == "__main__":
    print(train_with_mlflow("ppo", "CartPole-v1", 50_000))
