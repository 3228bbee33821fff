"""Derivatives, saliency methods and benchmarks: tensors in, tensors out.

The names here are the public interface. The modules behind them may change.
"""

from gradsight.explain.accelerate.accelerated import Accelerated
from gradsight.explain.accelerate.optimise import accelerate
from gradsight.explain.accelerate.plans import Plan, Precision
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
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import AT_INPUT, Probe, Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.benchmarks import (
    BENCHMARKS,
    Benchmark,
    ClassSensitivity,
    Faithfulness,
    Focus,
    Infidelity,
    Localization,
    Randomisation,
    Robustness,
    Score,
    Sparseness,
)
from gradsight.explain.benchmarks.base import (
    ExplainedBatch,
    LabelledBenchmark,
    OutputBenchmark,
    each_image,
)
from gradsight.explain.errors import ExplanationWarning, NotApplicableError, SettingError
from gradsight.explain.methods import (
    METHODS,
    RISE,
    Auto,
    CustomExplainer,
    Deconvolution,
    DeepLift,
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
    LibraGrad,
    Occlusion,
    SmoothGrad,
    VarGrad,
)
from gradsight.explain.methods.base import Remarks, Sign
from gradsight.explain.settings import setting
from gradsight.explain.targets import Target

__all__ = [
    "AT_INPUT",
    "BENCHMARKS",
    "METHODS",
    "RISE",
    "Accelerated",
    "Auto",
    "Batch",
    "Benchmark",
    "ClassSensitivity",
    "CustomExplainer",
    "Deconvolution",
    "DeepLift",
    "ExplainedBatch",
    "Explainer",
    "Explanation",
    "ExplanationWarning",
    "Faithfulness",
    "Focus",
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
    "LabelledBenchmark",
    "LayerCAM",
    "LibraGrad",
    "Localization",
    "NNGradChecker",
    "NotApplicableError",
    "Occlusion",
    "OperationGradChecker",
    "OutputBenchmark",
    "Plan",
    "Precision",
    "Probe",
    "Randomisation",
    "Recording",
    "Remarks",
    "Robustness",
    "Runner",
    "ScalarGradChecker",
    "Score",
    "SettingError",
    "Sign",
    "SmoothGrad",
    "Sparseness",
    "Target",
    "VarGrad",
    "Vjp",
    "accelerate",
    "batched_hessian",
    "batched_jacobian",
    "check_gradient",
    "check_jacobian",
    "compute_gradients",
    "each_image",
    "grad_all_with_sens",
    "setting",
]
