"""Derivatives, saliency methods and benchmarks: tensors in, tensors out.

The names here are the public interface. The modules behind them may change.
"""

from gradsight.explain.autodiff.checkers import (
    GradientMismatchError,
    NNGradChecker,
    OperationGradChecker,
    ScalarGradChecker,
    check_gradient,
    check_jacobian,
)
from gradsight.explain.autodiff.class_gradients import compute_gradients
from gradsight.explain.autodiff.grad_operation import GradOperation, grad_all_with_sens
from gradsight.explain.autodiff.products import Jvp, Vjp, batched_hessian, batched_jacobian
from gradsight.explain.backend.accelerate import accelerate
from gradsight.explain.backend.accelerated import Accelerated
from gradsight.explain.backend.plans import Plan, Precision
from gradsight.explain.benchmarks import (
    BENCHMARKS,
    Benchmark,
    ClassSensitivity,
    Faithfulness,
    Infidelity,
    Localization,
    Randomisation,
    Robustness,
    Score,
    Sparseness,
)
from gradsight.explain.errors import ExplanationWarning, NotApplicableError, SettingError
from gradsight.explain.methods import (
    METHODS,
    RISE,
    CustomExplainer,
    Deconvolution,
    Explainer,
    Explanation,
    GradCAM,
    GradCAMPlusPlus,
    Gradient,
    GradientShap,
    GuidedBackprop,
    GuidedGradCAM,
    HiResCAM,
    InputXGradient,
    IntegratedGradients,
    LayerCAM,
    Occlusion,
    SmoothGrad,
    VarGrad,
)

__all__ = [
    "BENCHMARKS",
    "METHODS",
    "RISE",
    "Accelerated",
    "Benchmark",
    "ClassSensitivity",
    "CustomExplainer",
    "Deconvolution",
    "Explainer",
    "Explanation",
    "ExplanationWarning",
    "Faithfulness",
    "GradCAM",
    "GradCAMPlusPlus",
    "GradOperation",
    "Gradient",
    "GradientMismatchError",
    "GradientShap",
    "GuidedBackprop",
    "GuidedGradCAM",
    "HiResCAM",
    "Infidelity",
    "InputXGradient",
    "IntegratedGradients",
    "Jvp",
    "LayerCAM",
    "Localization",
    "NNGradChecker",
    "NotApplicableError",
    "Occlusion",
    "OperationGradChecker",
    "Plan",
    "Precision",
    "Randomisation",
    "Robustness",
    "ScalarGradChecker",
    "Score",
    "SettingError",
    "SmoothGrad",
    "Sparseness",
    "VarGrad",
    "Vjp",
    "accelerate",
    "batched_hessian",
    "batched_jacobian",
    "check_gradient",
    "check_jacobian",
    "compute_gradients",
    "grad_all_with_sens",
]
