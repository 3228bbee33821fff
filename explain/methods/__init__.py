"""The explainers. Importing a method's module registers it."""

from gradsight.explain.methods import (
    auto,
    cam,
    deeplift,
    gradient,
    gradient_shap,
    integrated_gradients,
    kernel_shap,
    libragrad,
    lime,
    occlusion,
    relu_rules,
    rise,
    scorecam,
    smoothgrad,
    xrai,
)

__all__ = [
    "auto",
    "cam",
    "deeplift",
    "gradient",
    "gradient_shap",
    "integrated_gradients",
    "kernel_shap",
    "libragrad",
    "lime",
    "occlusion",
    "relu_rules",
    "rise",
    "scorecam",
    "smoothgrad",
    "xrai",
]
