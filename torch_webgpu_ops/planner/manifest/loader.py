"""Reads a manifest of either dialect. Nothing after this module knows which it was."""

import hashlib
from dataclasses import replace
from pathlib import Path

from ...errors import ManifestError, unknown
from ..layout import DTYPES
from ..templates.rendering import Templates
from .document import JsonNode
from .inheritance import extended
from .model import (
    Attribute,
    Capability,
    Derive,
    Field,
    Grid,
    Manifest,
    Pass,
    PassBinding,
    Port,
    Requirements,
    StorageBinding,
    TableBinding,
    Tensor,
    UniformBinding,
    Variant,
)
from .names import DECISION_NAMES, GLOBAL_NAMES, TENSOR_GROUPS, Names

_MANIFEST_KEYS = (
    "$schema domain name sinceVersion packed capabilities inputs outputs args attributes "
    "attributeDescriptions attributeConstraints typeConstraints tunables derive constants bindings "
    "bindingSets variants decisions fusesAs"
)
_ACCESSORS = "common/storage.wgsl.jinja"
_CAPABILITIES = [str(capability) for capability in Capability]
_ACCESS = ("uniform", "read-only-storage", "storage")


def load_manifest(path: Path) -> Manifest:
    root, origin = extended(JsonNode.read(path))
    return _Loader(root.only(_MANIFEST_KEYS), origin).manifest()


def _tensor_nodes(section: JsonNode) -> dict[str, JsonNode]:
    if isinstance(section.value, list):
        return {node["role"].identifier(): node for node in section}
    return {node.identifier(name): node for name, node in section.items()}


def _default(node: JsonNode) -> object:
    return node.only("default choices").value.get("default") if isinstance(node.value, dict) else node.value


def _choices(tunables: JsonNode) -> dict[str, list[object]]:
    return {
        name: [_default(node), *(value for value in node["choices"].expect(list) if value != _default(node))]
        for name, node in tunables.items()
        if isinstance(node.value, dict) and "choices" in node
    }


def _attributes(root: JsonNode) -> dict[str, Attribute]:
    declared, constraints = root.get("attributes", {}), root.get("attributeConstraints", {})
    attributes = {}
    for name, node in dict(declared.items() + constraints.items()).items():
        constraint = constraints.get(name, {}).only("required values")
        attributes[node.identifier(name)] = Attribute(
            default=_default(declared.get(name, None)),
            required=constraint.get("required", False).expect(bool),
            values=tuple(constraint["values"].expect(list)) if "values" in constraint else None,
        )
    return attributes


def _refuse_text_as_number(root: JsonNode, manifest: Manifest) -> None:
    passes = [spec for variant in manifest.variants for spec in variant.passes]
    uniforms = [item for spec in passes for item in spec.bindings if isinstance(item, UniformBinding)]
    passed = {field.value.source.strip() for uniform in uniforms for field in uniform.fields}
    for section, group in (("attributes", "attrs"), ("tunables", "tunables")):
        for name, node in root.get(section, {}).items():
            if f"{group}.{name}" in passed and isinstance(default := _default(node), str | dict):
                node.fail(f"the default is {default!r}; expected a number, since a uniform takes it")


def _requirements(node: JsonNode) -> Requirements:
    node.only("features limits subgroupMatrixConfigs")
    configs = node.get("subgroupMatrixConfigs", [])
    return Requirements(
        features=tuple(feature.expect(str) for feature in node.get("features", [])),
        limits={name: limit.expect(int) for name, limit in node.get("limits", {}).items()},
        matrix_configs=tuple(item.only("componentType resultComponentType M N K").value for item in configs),
    )


def _dispatch(node: JsonNode, names: Names) -> Grid:
    if "threads" in node.only("x y z threads workgroupSize workgroups"):
        node.only("threads workgroupSize")
        threads, size = (names.expression(node[key]).source for key in ("threads", "workgroupSize"))
        return Grid((names.expression(node, f"ceilDiv(({threads}), ({size}))"),), folded=True)
    if "workgroups" in node:
        return Grid((names.expression(node.only("workgroups")["workgroups"]),), folded=True)
    return Grid(tuple(names.expression(node.only("x y z").get(axis, 1)) for axis in "xyz"), folded=False)


def _uniform(name: str, struct: JsonNode, names: Names) -> UniformBinding:
    struct_name = name[0].upper() + name[1:] + ("Struct" if not name[0].islower() else "")
    if isinstance(struct.value, dict):
        struct_name = struct.only("name fields").get("name", struct_name).identifier()
        struct = struct["fields"]
    fields = tuple(
        Field(
            field.only("name type value")["name"].identifier(),
            field["type"].choice("field type", ("u32", "i32", "f32")),
            names.expression(field["value"]),
        )
        for field in struct
    )
    if not fields:
        struct.fail("a uniform needs at least one field")
    return UniformBinding(name, struct_name, fields)


def _refuse_repeats(node: JsonNode, kind: str, names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            node.fail(f"the {kind} {name!r} is used twice")
        seen.add(name)


class _Loader:
    def __init__(self, root: JsonNode, origin: Path) -> None:
        self.root, self.origin = root, origin
        self.templates = Templates(origin.parent)
        self.inputs, self.outputs = _tensor_nodes(root["inputs"]), _tensor_nodes(root["outputs"])
        self.tensors = [*self.inputs, *self.outputs]
        _refuse_repeats(root["outputs"], "tensor name", self.tensors)
        self.types = {
            name: tuple(dtype.choice("dtype", DTYPES) for dtype in dtypes)
            for name, dtypes in root.get("typeConstraints", {}).items()
        }
        self.roles = {
            name: arg.only("kind semantic role required")["semantic"].choice("tensor", self.tensors)
            for name, arg in root.get("args", {}).items()
        }

    def manifest(self) -> Manifest:
        root = self.root
        attributes = _attributes(root)
        tunables = {name: _default(node) for name, node in root.get("tunables", {}).items()}
        groups = dict.fromkeys(TENSOR_GROUPS, self.tensors)
        top = Names(GLOBAL_NAMES, {**groups, "attrs": attributes, "tunables": tunables, "dtypes": self.types})
        names, derive = self._level(top, root.get("derive", {}), root.get("constants", {}))
        variants = [self._variant(node, names) for node in root["variants"]]
        _refuse_repeats(root["variants"], "variant id", [variant.id for variant in variants])
        if not variants or not self.outputs:
            root.fail("a manifest needs at least one output and one variant")
        promised = root.get("capabilities", [])
        manifest = Manifest(
            path=root.file,
            op=self.origin.stem,
            domain=root.get("domain", "").expect(str),
            name=root["name"].expect(str),
            packed=root.get("packed", False).expect(bool),
            capabilities=frozenset(Capability(node.choice("capability", _CAPABILITIES)) for node in promised),
            inputs=tuple(self._tensor(name, node, names) for name, node in self.inputs.items()),
            outputs=tuple(self._tensor(name, node, names) for name, node in self.outputs.items()),
            attributes=attributes,
            types=self.types,
            tunables=tunables,
            derive=derive,
            decisions=Names(DECISION_NAMES, {"tunables": tunables}).inner(root.get("decisions", {}))[1],
            fuses_as=root["fusesAs"].choice("operation", ("add", "multiply")) if "fusesAs" in root else None,
            variants=tuple(sorted(variants, key=lambda variant: -variant.priority)),
            templates=self.templates,
            choices=_choices(root.get("tunables", {})),
            digest=hashlib.sha256(ascii((root.value, self.templates.sources)).encode()).hexdigest(),
        )
        _refuse_text_as_number(root, manifest)
        if manifest.fuses_as and (len(self.inputs), len(self.outputs)) != (2, 1):
            root["fusesAs"].fail("the op must have two inputs and one output")
        return manifest

    def _level(self, outer: Names, section: JsonNode, other: JsonNode) -> tuple[Names, Derive]:
        """Opens a level of names, and reads the templates that they name as parts."""
        names, derive = outer.inner(section, other)
        try:
            for expression in derive.values():
                list(map(self.templates.load, expression.templates))
        except ManifestError as fault:
            section.fail(str(fault))
        return names, derive

    def _tensor(self, name: str, node: JsonNode, names: Names) -> Tensor:
        node.only("id role onnx dtype rank shape optional strided variadic port groupedAxis widens")
        port = node.get("port", False)
        terms = port.only("loads team pairs").value if isinstance(port.value, dict) else {}
        is_port = isinstance(port.value, dict) or port.expect(bool)
        if is_port and (name not in self.tensors or node.get("variadic", False).value):
            port.fail("only a single input or output can be a port")
        if is_port and _ACCESSORS not in self.templates.sources:
            port.fail(f"a port needs a template that includes {_ACCESSORS}")
        return Tensor(
            name=name,
            dtype=node["dtype"].choice("dtype", [*self.types, *DTYPES]),
            rank=names.optional(node, "rank"),
            shape=names.optional(node, "shape"),
            optional=node.get("optional", False).expect(bool),
            strided=node.get("strided", False).expect(bool),
            variadic=node.get("variadic", False).expect(bool),
            port=Port(**{key: names.expression(port[key]) for key in terms}) if is_port else None,
            widens=node.get("widens", False).expect(bool),
            grouped_axis=node["groupedAxis"].expect(int) if "groupedAxis" in node else None,
        )

    def _variant(self, node: JsonNode, outer: Names) -> Variant:
        node.only("id priority requires when demoteWhen derive constants intermediates passes")
        names, derive = self._level(outer, node.get("derive", {}), node.get("constants", {}))
        scratch = node.get("intermediates", [])
        intermediates = tuple(self._tensor(item["id"].identifier(), item, names) for item in scratch)
        for item in scratch:
            names.expression(item["shape"])
        tensors = [*self.tensors, *(tensor.name for tensor in intermediates)]
        _refuse_repeats(scratch, "tensor name", tensors)
        passes = tuple(self._pass(item, names, tensors) for item in node["passes"])
        bindings = [binding for spec in passes for binding in spec.bindings]
        written = {item.tensor for item in bindings if isinstance(item, StorageBinding) and item.writable}
        for name in self.outputs.keys() - written:
            node["passes"].fail(f"no pass writes the output {name!r}")
        return Variant(
            id=node["id"].expect(str),
            priority=node.get("priority", 0).expect(int),
            requires=_requirements(node.get("requires", {})),
            when=tuple(outer.expression(clause) for clause in node.get("when", [])),
            demote_when=tuple(outer.expression(clause) for clause in node.get("demoteWhen", [])),
            derive=derive,
            intermediates=intermediates,
            passes=passes,
        )

    def _pass(self, node: JsonNode, outer: Names, tensors: list[str]) -> Pass:
        node.only("id name shader source derive bindings dispatch repeat cost shares")
        repeat = outer.optional(node, "repeat")
        if repeat:
            outer = replace(outer, visible=outer.visible | {"round"})
        source = node.get("source", {}).only("shader inputs")
        names, derive = self._level(outer, node.get("derive", {}), source.get("inputs", {}))
        shader = source["shader"] if "shader" in source else node["shader"]
        shader_name = shader.expect(str)
        try:
            needed = self.templates.load(shader_name)
        except ManifestError as fault:
            shader.fail(str(fault))
        for name in sorted(needed - names.visible):
            shader.fail(f"{shader_name}: {unknown('name', name, names.visible)}")
        listed = node["bindings"]
        if isinstance(listed.value, str):
            sets = self.root.get("bindingSets", {})
            listed = sets[listed.choice("binding set", sets.expect(dict))]
        bindings = tuple(self._binding(item, names, tensors) for item in listed)
        _refuse_repeats(listed, "binding name", [binding.name for binding in bindings])
        buffers = [binding for binding in bindings if isinstance(binding, StorageBinding)]
        written = {buffer.tensor for buffer in buffers if buffer.writable}
        _refuse_repeats(listed, "writable tensor", [b.tensor for b in buffers if b.tensor in written])
        shares = node.get("shares", {}).only("threads memory")
        return Pass(
            name=node.get("name", shader_name).expect(str),
            shader=shader_name,
            derive=derive,
            bindings=bindings,
            dispatch=_dispatch(node["dispatch"], names),
            repeat=repeat,
            cost=names.optional(node, "cost"),
            shares=tuple(names.expression(shares[key]) for key in ("threads", "memory") if "shares" in node),
        )

    def _binding(self, node: JsonNode, names: Names, tensors: list[str]) -> PassBinding:
        handle = None
        if isinstance(node.value, str):
            shared = self.root.get("bindings", {})
            handle = node.choice("binding", [*shared.expect(dict), *tensors])
            node = shared.get(handle, {})
        node.only("name arg semantic buffer elementType lanes length atomic struct table")
        name = node.get("name", handle).identifier()
        if "struct" in node:
            return _uniform(name, node["struct"], names)
        if "table" in node:
            return TableBinding(name, names.expression(node["table"]))
        target = node["arg"] if "arg" in node else node.get("semantic", name)
        chosen = target.choice("tensor", [*tensors, *self.roles])
        tensor = self.roles.get(chosen, chosen)
        access = node.get("buffer", "read-only-storage" if tensor in self.inputs else "storage")
        if isinstance(access.value, dict):
            access = access.only("type")["type"]
        if access.choice("buffer type", _ACCESS) == "uniform":
            access.fail("a uniform binding needs a `struct`")
        if access.value == "storage" and tensor in self.inputs:
            access.fail(f"the input {tensor!r} cannot be writable")
        return StorageBinding(
            name=name,
            tensor=tensor,
            writable=access.value == "storage",
            element_type=names.reference(node, "elementType"),
            lanes=names.optional(node, "lanes"),
            length=names.reference(node, "length"),
            atomic=names.optional(node, "atomic"),
        )
