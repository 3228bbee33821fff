"""What a network's output means. A task is one module here, and one entry in `TASKS`."""

from gradsight.models.errors import require_known
from gradsight.models.tasks.base import Task
from gradsight.models.tasks.classification import Classification
from gradsight.models.tasks.detection import Detection
from gradsight.models.tasks.embedding import Embedding
from gradsight.models.tasks.regression import Regression
from gradsight.models.tasks.segmentation import Segmentation

__all__ = ["Task", "task_named"]

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Regression, Embedding, Segmentation, Detection)
}


def task_named(name: str | None) -> type[Task]:
    if name is not None:
        require_known(name, TASKS, "task")
    return TASKS[name or Classification.name]
