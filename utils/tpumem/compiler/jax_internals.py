"""Every private name of JAX that tpumem uses. No other module may name one.

Names are looked up when they are used, so that one which a new JAX has moved gets a clear error,
and so that the worker, which needs only jaxlib, does not import jax.
"""

import pkgutil
import threading
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn
from unittest import mock

from tpumem.compiler import runtime
from tpumem.model import CompilerError

_intercepting = threading.Lock()


class Global(StrEnum):
    """Modules, and names in them, as `module:name`."""

    COMPILE = "jax._src.compiler:compile_or_get_cached"
    LIBTPU_PATH = "jax._src.cloud_tpu_init:get_tpu_library_path"
    TO_BYTECODE = "jax._src.interpreters.mlir:module_to_bytecode"
    CPU_CLIENT = "jaxlib.xla_client:make_cpu_client"
    LOAD_PLUGIN = "jaxlib.xla_client:load_pjrt_plugin_dynamically"
    START_PLUGIN = "jaxlib.xla_client:initialize_pjrt_plugin"
    TOPOLOGY = "jaxlib.xla_client:make_tfrt_tpu_c_api_device_topology"
    TOPOLOGY_DEVICES = "jaxlib.xla_client:DeviceTopology._make_compile_only_devices"
    DEVICE_LIST = "jaxlib.xla_client:DeviceList"
    COMPILE_OPTIONS = "jaxlib.xla_client:CompileOptions"
    IR = "jaxlib.mlir.ir:"
    UPSTREAM_DIALECTS = "jaxlib.mlir._mlir_libs._jax_mlir_ext:register_dialects"
    MHLO_DIALECT = "jaxlib.mlir.dialects.mhlo:register_mhlo_dialect"
    CHLO_DIALECT = "jaxlib.mlir.dialects.chlo:register_dialect"
    SHARDY_DIALECT = "jaxlib.mlir.dialects.sdy:register_dialect"
    STABLEHLO_DIALECT = "jaxlib.mlir.dialects.stablehlo:register_dialect"

    def get(self) -> Any:
        try:
            return pkgutil.resolve_name(self)
        except (ImportError, AttributeError) as error:
            raise _moved(self) from error


class OfLowered(StrEnum):
    """Attributes of a `jax.stages.Lowered`."""

    DEVICES = "_lowering._device_list"
    COMPILER_OPTIONS = "_lowering._compiler_options_kvs"
    COMPILE_ARGUMENTS = "_lowering.compile_args"

    def get(self, lowered: Any) -> Any:
        try:
            return attrgetter(self)(lowered)
        except AttributeError as error:
            raise _moved(f"Lowered.{self}") from error


def _moved(name: str) -> CompilerError:
    return CompilerError(f"jax {runtime.installed('jax')} has moved {name}; update tpumem")


def devices(lowered: Any) -> list[Any]:
    return list(OfLowered.DEVICES.get(lowered) or ())


def shardings(lowered: Any) -> list[Any]:
    """Those of the arguments, and then those of the results."""
    given = OfLowered.COMPILE_ARGUMENTS.get(lowered)
    return [*given["in_shardings"], *given["out_shardings"]]


class _Intercepted(Exception):
    pass


def compile_request(
    lowered: Any, compiler_options: dict[str, Any]
) -> tuple[bytes, bytes, list[int]]:
    """Let JAX prepare a compile as it always does, and take what it would give to libtpu.

    That is the module's bytecode, the serialized options, and the ids of the devices.
    """
    original, thread = Global.COMPILE.get(), threading.get_ident()

    def stop(backend: Any, module: Any, devices: Any, options: Any, *_: Any, **__: Any) -> NoReturn:
        bytecode = Global.TO_BYTECODE.get()(module)
        raise _Intercepted(bytecode, options.SerializeAsString(), [d.id for d in devices.flat])

    def intercept(*args: Any, **kwargs: Any) -> Any:
        return (stop if threading.get_ident() == thread else original)(*args, **kwargs)

    with _intercepting, mock.patch(Global.COMPILE.replace(":", "."), intercept):
        try:
            lowered.compile(compiler_options=compiler_options)
        except _Intercepted as request:
            return request.args
    raise _moved(f"its call of {Global.COMPILE}")


def compile_with_libtpu(
    bytecode: bytes, options: bytes, ids: Sequence[int], libtpu: str, topology: dict[str, Any]
) -> None:
    """Carry out a `compile_request`. Its only results are the dump and any error."""
    Global.LOAD_PLUGIN.get()("tpu", libtpu)
    Global.START_PLUGIN.get()("tpu")
    described = Global.TOPOLOGY_DEVICES.get()(Global.TOPOLOGY.get()(**topology))
    by_id = {device.id: device for device in described}
    compile_: Callable[[Any], Any] = partial(
        described[0].client.compile,
        executable_devices=Global.DEVICE_LIST.get()(tuple(by_id[i] for i in ids)),
        compile_options=Global.COMPILE_OPTIONS.get().ParseFromString(options),
    )
    try:
        compile_(_parse(bytecode))
    except TypeError:  # jaxlib 0.7 parses for itself
        compile_(bytecode)


def _parse(bytecode: bytes) -> Any:
    ir = Global.IR.get()
    upstream, context = ir.DialectRegistry(), ir.Context()
    Global.UPSTREAM_DIALECTS.get()(upstream)
    context.append_dialect_registry(upstream)
    for dialect in (
        Global.MHLO_DIALECT,
        Global.CHLO_DIALECT,
        Global.SHARDY_DIALECT,
        Global.STABLEHLO_DIALECT,
    ):
        dialect.get()(context)
    return ir.Module.parse(bytecode, context)
