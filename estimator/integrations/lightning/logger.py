"""What a LightningModule finds as `self.logger`. Its `experiment` has the common methods of a SummaryWriter."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from estimator.backends.torch.convert import to_host
from estimator.integrations.lightning.inspection import not_honoured
from estimator.loggers.images import as_pixels


class StandIn:
    """Takes the place of one of Lightning's objects, and refuses by name whatever it lacks."""

    shown_as: str
    cure: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise not_honoured(f"{self.shown_as}.{name}", self.cure)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return self


class Logger(StandIn):
    shown_as = "logger"
    cure = "It has experiment, log_metrics and log_dir. Other trackers go into RunConfig(loggers=)."

    name = "estimator"
    version = 0

    def __init__(self, driver: Any) -> None:
        self.experiment = Experiment(driver)
        self.log_dir = self.save_dir = self.root_dir = str(driver.model.model_dir)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.add_scalars("", metrics, step)

    def log_hyperparams(self, params: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self.experiment.add_text("hyperparameters", str(params))
        self.log_metrics(metrics or {})


class Experiment(StandIn):
    shown_as = "logger.experiment"
    cure = "It has add_scalar, add_scalars, add_histogram, add_image, add_images, add_figure and add_text."

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self._write("scalars", global_step, {tag: float(to_host(scalar_value))})

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: int | None = None) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}".lstrip("/"), value, global_step)

    def add_histogram(self, tag: str, values: Any, global_step: int | None = None) -> None:
        self._write("histogram", global_step, tag, np.asarray(to_host(values)))

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._write("text", global_step, tag, text_string)

    def add_image(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "CHW") -> None:
        """Several images go side by side. As in a SummaryWriter, floats are clipped to 0..1."""
        array = np.asarray(to_host(img_tensor))
        axes = dataformats.upper()
        for missing in sorted({*"NC"} - {*axes}):
            array = array[None]
            axes = missing + axes
        array = array.transpose([axes.index(each) for each in "HNWC"])
        array = array.reshape(len(array), -1, array.shape[-1])
        pixels = array if array.dtype == np.uint8 else np.nan_to_num(array.astype(np.float32)).clip(0, 1)
        self._write("image", global_step, tag, as_pixels(tag, pixels))

    def add_images(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "NCHW") -> None:
        self.add_image(tag, img_tensor, global_step, dataformats)

    def add_figure(self, tag: str, figure: Any, global_step: int | None = None, close: bool = True) -> None:
        from matplotlib import pyplot
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        self.add_image(tag, np.array(canvas.buffer_rgba()), global_step, "HWC")
        if close:
            pyplot.close(figure)

    def _write(self, kind: str, step: int | torch.Tensor | None, *arguments: Any) -> None:
        """A replay writes nothing, nor does a hook that runs before `fit` has opened its curves."""
        driver = self._driver
        model = driver.model
        if driver.is_replay or not model.config.is_chief:
            return
        step = driver.global_step if step is None else int(step)
        if model.fit_session:
            getattr(model.fit_session.recorder.logger, kind)(step, *arguments)
        elif driver.stage != "fit":
            with contextlib.closing(model.stored_run.open_logger()) as logger:
                getattr(logger, kind)(step, *arguments)
