"""A YAML loader with limits on alias expansion and nesting depth."""

import functools
from typing import Any

import yaml

from dstrain.core import limits


def load_yaml(text: str, loader: type[Any]) -> Any:
    """Parse YAML. Raise yaml.YAMLError if it is too large or deep with its aliases expanded."""
    reader = loader(text)
    try:
        root = reader.get_single_node()
        return root and _construct(reader, root, max(len(text), limits.CONFIG_BYTES))
    except RecursionError:
        raise _too_deep(None) from None
    finally:
        reader.dispose()


def _construct(reader: Any, root: yaml.Node, max_characters: int) -> Any:
    @functools.cache
    def size_of(node: yaml.Node, depth: int) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) or 1
        if depth > limits.NESTING:
            raise _too_deep(node.start_mark)
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [one for pair in node.value for one in pair] if is_mapping else node.value
        size = 1 + sum(size_of(child, depth + 1) for child in children)
        if size > max_characters:
            problem = f"its aliases expand to over {max_characters:,} characters"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return size

    size_of(root, 1)
    return reader.construct_document(root)


def _too_deep(mark: Any) -> yaml.YAMLError:
    problem = f"it is nested more than {limits.NESTING} levels deep"
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
