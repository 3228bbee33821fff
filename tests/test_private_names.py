"""What we assume about the private names of torch, Pillow and uvicorn.

These names have no public equivalent, so pyproject.toml caps the versions of their libraries.
Before raising a cap, run this file under the new version. Each test pins the behaviour that we
rely on, and the last ones refuse a private name that has no test here.
"""

import ast
import asyncio
import importlib
import io
import pickle
import re
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import uvicorn
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from gradsight.explain.eager import uncheckpointed
from support.networks import Function, images

ROOT = Path(__file__).parents[1]
LIBRARIES = ("torch", "torchvision", "PIL", "uvicorn")
PINNED = set()
aten = torch.ops.aten
needs_onednn = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN"
)


def pins(*names):
    """Declares the private names whose behaviour the decorated test checks."""
    PINNED.update(names)
    return lambda test: test


class CallNames(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


class TestModules:
    @pins("_version")
    def test_a_tensor_counts_the_writes_to_it(self):
        values = torch.zeros(2)
        before = values._version
        values[0] = 1
        assert values._version > before

    @pins("_parameters", "_buffers")
    def test_a_layer_reads_its_tensors_from_its_tables(self):
        norm = nn.BatchNorm1d(1, eps=1e-12).eval()
        norm._parameters["weight"] = nn.Parameter(torch.tensor([2.0]))
        norm._buffers["running_mean"] = torch.tensor([1.0])
        assert norm(torch.tensor([[4.0]])).item() == pytest.approx(6)

    @pins("_modules", "_non_persistent_buffers_set")
    def test_four_tables_hold_all_of_a_modules_layers_and_tensors(self):
        network, twin = nn.Sequential(nn.Linear(1, 1)), nn.Module()
        network.scale = nn.Parameter(torch.ones(1))
        network.register_buffer("saved", torch.ones(1))
        network.register_buffer("unsaved", torch.ones(1), persistent=False)
        pickled = network.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[2]
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(twin)[table] = pickled[table]
            assert pickled[table] is vars(network)[table]
        assert list(twin.state_dict()) == ["scale", "saved", "0.weight", "0.bias"]
        assert twin.unsaved is network.unsaved

    @pins("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    @pytest.mark.parametrize(
        ("register", "table"),
        [
            ("register_forward_hook", "_forward_hooks"),
            ("register_forward_pre_hook", "_forward_pre_hooks"),
            ("register_full_backward_hook", "_backward_hooks"),
            ("register_full_backward_pre_hook", "_backward_pre_hooks"),
        ],
    )
    def test_a_hook_is_a_value_in_its_table_until_it_is_removed(self, register, table):
        layer, hook = nn.ReLU(), lambda *_: None
        with getattr(layer, register)(hook):
            assert list(vars(layer)[table].values()) == [hook]
        assert not vars(layer)[table]

    def test_every_kind_of_hook_is_in_a_dict_whose_name_ends_in_hooks(self):
        """models/fingerprint.py finds a layer's hooks by that ending."""
        layer = nn.ReLU()
        tables = [table for name, table in vars(layer).items() if name.endswith("_hooks")]
        assert all(isinstance(table, dict) for table in tables)
        kinds = [name for name in dir(layer) if re.fullmatch(r"register_\w+_hook", name)]
        assert "register_forward_hook" in kinds
        for register in kinds:
            layer = nn.ReLU()
            getattr(layer, register)(lambda *_: None)
            assert any(table for name, table in vars(layer).items() if name.endswith("_hooks"))


class TestCompiling:
    @pins("_orig_mod")
    def test_compiling_a_module_adds_this_level_to_its_names(self):
        layer = nn.ReLU()
        wrapper = torch.compile(layer, backend="eager")
        assert wrapper._modules["_orig_mod"] is layer

    @pins("torch._dynamo")
    def test_compiling_goes_through_the_dynamo_module(self):
        """explain/eager.py assumes that nothing is compiled until that module is imported."""
        wrapper = torch.compile(nn.ReLU(), backend="eager")
        assert type(wrapper).__module__.startswith("torch._dynamo.")

    @pins("torch._dynamo.maybe_mark_dynamic")
    def test_a_dynamic_batch_size_is_compiled_once(self):
        graphs = []
        compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
        for count in (3, 5):
            x = torch.ones(count, 2)
            torch._dynamo.maybe_mark_dynamic(x, 0)
            compiled(x)
        assert len(graphs) == 1

    @pins("torch._functorch.config")
    def test_without_donated_buffers_a_compiled_backward_pass_can_be_repeated(self):
        config = importlib.import_module("torch._functorch.config")
        x = images(3).requires_grad_()
        with config.patch(donated_buffer=False):
            assert not config.donated_buffer
            y = torch.compile(lambda x: x.sin().sin().sum(), backend="aot_eager")(x)
            first, second = (torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second)

    @pins("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    @pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
    def test_training_wrappers_add_these_levels_to_a_name(self):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

        wrapper = checkpoint_wrapper(nn.ReLU())
        assert list(dict(wrapper.named_children())) == ["_checkpoint_wrapped_module"]
        assert FSDP_WRAPPED_MODULE == "_fsdp_wrapped_module"


class TestAutograd:
    @pins("_saved_input")
    def test_a_batch_norms_node_holds_its_input(self):
        x = images(1, 2, 3, 3).requires_grad_()
        node = nn.BatchNorm2d(2).eval()(x).grad_fn
        assert node.name() == "NativeBatchNormBackward0"
        assert node._saved_input is x

    @pins("torch.utils.checkpoint._checkpoint_without_reentrant_generator")
    @pytest.mark.parametrize("reentrant", [True, False])
    def test_checkpoint_goes_through_the_two_helpers_that_we_replace(self, reentrant):
        runs = []
        with uncheckpointed():
            x = images(2).requires_grad_()
            y = checkpoint(lambda x: runs.append(1) or x.sin(), x, use_reentrant=reentrant)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())
        assert len(runs) == 1

    @pins("torch._C._are_functorch_transforms_active")
    def test_a_function_can_tell_that_it_runs_under_torch_func(self):
        seen = []

        def square(x):
            seen.append(torch._C._are_functorch_transforms_active())
            return x * x

        square(torch.tensor(1.0))
        torch.func.grad(square)(torch.tensor(1.0))
        torch.func.vmap(square)(torch.ones(2))
        assert seen == [False, True, True]

    @pins("torch.overrides._get_current_function_mode_stack")
    def test_the_stack_of_function_modes_lists_those_that_are_on(self):
        with CallNames() as mode:
            inside = torch.overrides._get_current_function_mode_stack()
        assert inside == [mode]
        assert torch.overrides._get_current_function_mode_stack() == []

    @pins("torch.utils._python_dispatch.TorchDispatchMode")
    def test_a_dispatch_mode_sees_the_backward_pass_and_which_calls_write(self):
        writes = {}

        class Mode(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                writes[func] = func._schema.is_mutable
                return func(*args, **(kwargs or {}))

        x = images(2).requires_grad_()
        with Mode():
            torch.autograd.grad(x.clone().relu_().sum(), x)
        assert writes[aten.relu_.default] is True
        assert writes[aten.threshold_backward.default] is False

    @pins("_set_grad_enabled", "_assert")
    def test_a_function_mode_sees_these_calls_by_name(self):
        with CallNames() as calls, torch.no_grad():
            torch._assert(True, "")
        assert {"_set_grad_enabled", "_assert"} <= set(calls.names)

    @pins(
        *(
            f"torch.utils._pytree.tree_{verb}"
            for verb in ("flatten", "unflatten", "leaves", "map", "map_only")
        )
    )
    def test_trees_keep_their_structure_and_none_is_a_leaf(self):
        tree = (1, {"a": [2.0, None]})
        leaves, structure = _pytree.tree_flatten(tree)
        assert leaves == _pytree.tree_leaves(tree) == [1, 2.0, None]
        assert _pytree.tree_unflatten("xyz", structure) == ("x", {"a": ["y", "z"]})
        assert _pytree.tree_map(str, tree) == ("1", {"a": ["2.0", "None"]})
        assert _pytree.tree_map_only((int, str), str, tree) == ("1", {"a": [2.0, None]})


@needs_onednn
class TestOneDnn:
    @staticmethod
    def packed(weight, shape):
        return torch.ops.mkldnn._reorder_convolution_weight(
            weight, (1, 0), (2, 1), (1, 2), 1, shape
        )

    @pins("torch.ops.mkldnn._convolution_pointwise", "torch.ops.mkldnn._reorder_convolution_weight")
    @pytest.mark.parametrize(("after", "activate"), [("none", nn.Identity()), ("relu", F.relu)])
    def test_a_packed_convolution_takes_padding_before_stride(self, after, activate):
        x = images(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
        weight, bias = images(4, 3, 3, 3, seed=1), images(4, seed=2)
        found = torch.ops.mkldnn._convolution_pointwise(
            x, self.packed(weight, x.shape), bias, (1, 0), (2, 1), (1, 2), 1, after, [], ""
        )
        expected = F.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 0), dilation=(1, 2))
        torch.testing.assert_close(found, activate(expected))

    @pins(*(f"torch.ops.mkldnn._convolution_pointwise.{form}" for form in ("default", "binary")))
    def test_a_packed_convolution_can_add_a_tensor_before_its_relu(self):
        x = images(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
        weight = images(4, 3, 3, 3, seed=1)
        y = F.conv2d(x, weight, stride=(2, 1), padding=(1, 0), dilation=(1, 2))
        addend = y.flip(1)
        layer = self.packed(weight, x.shape), None, (1, 0), (2, 1), (1, 2), 1
        found = torch.ops.mkldnn._convolution_pointwise.binary(
            x, addend, *layer, "add", None, "relu", [], None
        )
        torch.testing.assert_close(found, (y + y.flip(1)).relu())
        assert torch.equal(addend, y.flip(1))

    @pins(*(f"torch.ops.mkldnn._linear_pointwise{form}" for form in ("", ".default", ".binary")))
    @pins("torch.ops.mkldnn._reorder_linear_weight")
    def test_a_packed_linear_layer_can_apply_a_relu_or_add_a_tensor(self):
        x, weight, bias = images(2, 5, 3), images(4, 3, seed=1), images(4, seed=2)
        packed, y = torch.ops.mkldnn._reorder_linear_weight(weight, 10), F.linear(x, weight, bias)
        linear = torch.ops.mkldnn._linear_pointwise
        torch.testing.assert_close(linear.default(x, packed, bias, "relu", [], ""), y.relu())
        torch.testing.assert_close(linear.binary(x, y, packed, bias, "add"), 2 * y)

    @pins("torch.ops.mkldnn._get_mkldnn_serialized_md")
    def test_a_packed_weights_layout_can_be_compared_as_bytes(self):
        def layout(weight):
            packed = self.packed(weight, (1, 3, 8, 8))
            return torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()

        assert layout(images(4, 3, 3, 3)) == layout(images(4, 3, 3, 3, seed=1))
        assert layout(images(4, 3, 3, 3)) != layout(images(8, 3, 3, 3))

    @pins("torch.ops.mkldnn._is_mkldnn_bf16_supported")
    def test_bfloat16_convolutions_run_where_they_are_said_to(self):
        supported = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        assert isinstance(supported, bool)
        if supported:
            x, weight = torch.ones(1, 2, 1, 1).bfloat16(), torch.ones(1, 2, 1, 1).bfloat16()
            arguments = (0, 0), (1, 1), (1, 1), 1, "none", [], ""
            assert torch.ops.mkldnn._convolution_pointwise(x, weight, None, *arguments).item() == 2


class TestFiles:
    @pins(
        "torch._utils._rebuild_tensor_v2",
        "torch._utils._rebuild_parameter",
        "torch._utils._rebuild_parameter_with_state",
    )
    def test_torch_save_names_these_functions_to_rebuild_tensors(self):
        tagged = nn.Parameter(images(2))
        tagged.tag = 1
        for tensor, name in [
            (images(2), "_rebuild_tensor_v2"),
            (nn.Parameter(images(2)), "_rebuild_parameter"),
            (tagged, "_rebuild_parameter_with_state"),
        ]:
            torch.save(tensor, file := io.BytesIO())
            with zipfile.ZipFile(file) as archive:
                assert f"torch._utils\n{name}\n".encode() in archive.read("archive/data.pkl")
            rebuild, arguments = tensor.__reduce_ex__(2)
            assert rebuild is getattr(torch._utils, name)
            assert torch.equal(rebuild(*arguments), tensor)
        assert torch.equal(tagged.__reduce_ex__(2)[1][0], tagged)

    @pins("torch._tensor._rebuild_from_type_v2")
    def test_a_tensor_with_attributes_is_saved_as_a_plain_one_with_its_type(self):
        tagged = images(2)
        tagged.tag = 1
        outer, (rebuild, kind, arguments, _) = tagged.__reduce_ex__(2)
        assert outer == torch._tensor._rebuild_from_type_v2
        assert kind == torch.Tensor
        assert torch.equal(rebuild(*arguments), tagged)

    @pins("_metadata")
    def test_a_state_dict_lists_its_layers_without_weights_too(self):
        torch.save(nn.Sequential(nn.Linear(1, 1), nn.Tanh()).state_dict(), file := io.BytesIO())
        assert list(torch.load(io.BytesIO(file.getvalue()))._metadata) == ["", "0", "1"]

    @pins("torch._ops.OpOverload", "_schema")
    def test_an_exported_operation_gives_its_arguments_names_and_defaults(self):
        program = torch.export.export(Function(lambda x: x.sum(0)), (images(2, 2),))
        (operation,) = [
            n.target for n in program.graph.nodes if isinstance(n.target, torch._ops.OpOverload)
        ]
        defaults = {each.name: each.default_value for each in operation._schema.arguments}
        assert list(defaults)[:3] == ["self", "dim", "keepdim"]
        assert defaults["keepdim"] is False

    @pins("torch.ops.aten._unsafe_view.default")
    def test_an_unsafe_view_is_a_reshape(self):
        x = images(2, 3)
        assert torch.equal(aten._unsafe_view.default(x, [3, 2]), aten.reshape.default(x, [3, 2]))

    @pins("torch.ops.aten._assert_tensor_metadata.default", "_assert_tensor_metadata.default")
    def test_the_metadata_assertion_has_no_result_and_can_be_left_out(self):
        program = torch.export.export(Function(lambda x: x.to(torch.float64)), (images(2),))
        assertion = aten._assert_tensor_metadata.default
        (node,) = [node for node in program.graph.nodes if node.target is assertion]
        assert not node.users
        assert assertion.__name__ == "_assert_tensor_metadata.default"


class TestPillow:
    """`tile`, `decoderconfig` and `use_load_libtiff` are for Pillow's plug-ins, not its users."""

    @staticmethod
    def opened(kind, **options):
        Image.new("RGB", (16, 16), (1, 2, 3)).save(file := io.BytesIO(), kind, **options)
        return Image.open(file)

    @pins("_new")
    def test_new_makes_a_plain_image_over_the_same_pixels(self):
        image = self.opened("PNG")
        image.load()
        plain = image._new(image.im)
        image.putpixel((0, 0), (9, 9, 9))
        assert type(plain) is Image.Image
        assert plain.mode == "RGB"
        assert plain.size == (16, 16)
        assert plain.getpixel((0, 0)) == (9, 9, 9)

    @pytest.mark.parametrize("kind", ["PNG", "TIFF"])
    def test_a_tiles_raw_mode_says_how_it_is_unpacked_and_loading_clears_it(self, kind):
        image = self.opened(kind)
        (tile,) = image.tile
        bare = isinstance(tile.args, str)
        assert (tile.args if bare else tile.args[0]) == "RGB"
        image.tile[0] = tile._replace(args="BGR" if bare else ("BGR", *tile.args[1:]))
        assert np.asarray(image)[0, 0].tolist() == [3, 2, 1]
        assert not image.tile

    def test_a_draft_size_shows_in_the_decoders_configuration(self):
        image = self.opened("JPEG")
        assert not image.decoderconfig
        image.draft("RGB", (8, 8))
        assert image.decoderconfig

    @pins("_setup")
    def test_a_tiff_is_planned_by_its_tags_as_they_are_in_setup(self):
        class Inverted(TiffImageFile):
            def _setup(self):
                self.tag_v2[262] = 0  # White is zero.
                super()._setup()

        Image.new("L", (2, 2), 55).save(file := io.BytesIO(), "TIFF")
        assert Inverted(io.BytesIO(file.getvalue())).getpixel((0, 0)) == 200

    def test_only_a_compressed_tiff_is_read_by_libtiff(self):
        assert not self.opened("TIFF").use_load_libtiff
        assert self.opened("TIFF", compression="tiff_lzw").use_load_libtiff


def test_uvicorns_protocol_tells_whether_a_response_is_under_way():
    """app/api/middleware/timeouts.py subclasses `H11Protocol`, which uvicorn does not document."""

    async def exchange():
        may_answer, completed = asyncio.Event(), asyncio.Event()

        async def app(scope, receive, send):
            await may_answer.wait()
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

        class Protocol(H11Protocol):
            def on_response_complete(self):
                super().on_response_complete()
                completed.set()

        config = uvicorn.Config(app, http=Protocol, ws="none", log_config=None)
        config.load()
        protocol = config.http_protocol_class(config, ServerState(), {})
        transport = Mock(asyncio.Transport)
        transport.get_extra_info.return_value, transport.is_closing.return_value = None, False
        protocol.connection_made(transport)
        protocol.data_received(b"GET / HTTP/1.1\r\nHost: test\r\n")
        assert protocol.cycle is None
        protocol.data_received(b"\r\n")
        assert not protocol.cycle.response_complete
        may_answer.set()
        await asyncio.wait_for(completed.wait(), 30)
        assert protocol.cycle.response_complete
        protocol.connection_lost(None)

    asyncio.run(exchange())


def is_private(name):
    return any(re.match("_[^_]", part) for part in name.split("."))


def private_names(source):
    """The libraries' private names in `source`, as dotted paths or as bare attribute names.

    The type of a variable is not known, so an attribute or a string counts if the libraries' main
    classes have an attribute of that name.
    """
    nodes = list(ast.walk(ast.parse(source)))
    owners = (nn.Module(), torch.Tensor, aten.relu.default, TestPillow.opened("TIFF"), H11Protocol)
    attributes = {name for owner in owners for name in dir(owner)}
    imported, found = {}, set()

    def path(node):
        if isinstance(node, ast.Attribute) and (parent := path(node.value)):
            return f"{parent}.{node.attr}"
        return imported.get(node.id) if isinstance(node, ast.Name) else None

    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                imported[alias.asname or root] = alias.name if alias.asname else root
                found.add(alias.name)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    for node in nodes:  # Aliases, such as `aten = torch.ops.aten`.
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if target := path(value):
                    imported[name] = target
    found.update(imported.values())
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        match node:
            case ast.Attribute() if path(node):
                found.add("" if node in inner else path(node))
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(attr=name):
                found.add(name)
            case ast.Constant(str(name)) if re.fullmatch(r"[\w.]+", name):
                found.add(name)
    return {n for n in found if is_private(n) and (n in attributes or n.split(".")[0] in LIBRARIES)}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch as t; t._C._f()", {"torch._C._f"}),
        ("import torch._dynamo", {"torch._dynamo"}),
        ("from PIL._util import is_path", {"PIL._util.is_path"}),
        ("from uvicorn import _types", {"uvicorn._types"}),
        ("import torch; aten = torch.ops.aten; aten._f.default", {"torch.ops.aten._f.default"}),
        ("layer._apply(f); image._copy()", {"_apply", "_copy"}),
        ("vars(layer)['_buffers']; load('torch._refs')", {"_buffers", "torch._refs"}),
        ("import os, torch; os._exit(0); torch.__version__; self._modules; batch._logits", set()),
    ],
)
def test_the_scan_finds_private_names_however_they_are_reached(source, names):
    assert private_names(source) == names


def test_every_private_name_in_the_source_is_pinned():
    unpinned = {
        str(path.relative_to(ROOT)): names
        for folder in ("app", "explain", "models")
        for path in (ROOT / folder).rglob("*.py")
        if (names := private_names(path.read_text(encoding="utf-8")) - PINNED)
    }
    assert not unpinned, "use a public name, or add a test with @pins to this file"
