"""Reading, translating and checking a DeepSpeed config."""

import codecs
import json
import typing

import pydantic
import pytest

from dstrain import UserError
from dstrain.config.ds import legacy
from dstrain.config.ds.ds_config import leaves
from dstrain.config.ds.reading import read_ds_config, shipped_configs
from dstrain.config.ds.schema import SCHEMA
from dstrain.config.planning.settings import checked

CLEAN = {
    "train_batch_size": 8,
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000_000, "overlap_comm": True},
}
TEXT = json.dumps(CLEAN, indent=2)


def check(config):
    return checked(read_ds_config(config))


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        ("// title\n" + TEXT.replace("8,", "8, # why\n\n /* more */")).encode(),
        TEXT.replace("true", "true,").encode(),
        TEXT.replace("8", '"8"').replace("500000000", '"5e8"').replace("true", '"True"').encode(),
        TEXT.replace("500000000", "5e8").replace("auto", "AUTO").replace("bf16", "BF16").encode(),
        TEXT.replace("{", '{"_comment": "x", "fp16": null,', 1).encode(),
        b"train_batch_size: 8\nbf16: {\n enabled: auto\n}\n"
        b"zero_optimization: {\n stage: 2\n reduce_bucket_size: 5e8\n overlap_comm: true\n}\n",
    ],
    ids=["bom, crlf", "utf-16", "comments", "trailing comma", "strings", "case", "notes", "hjson"],
)
def test_a_config_as_editors_save_it(tmp_path, saved):
    (tmp_path / "ds.conf").write_bytes(saved)
    assert json.dumps(check(str(tmp_path / "ds.conf")).tree) == json.dumps(CLEAN)


def test_inline_json_a_mapping_and_shipped_names():
    assert check(TEXT).tree == check(CLEAN).tree == CLEAN
    names = ["zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_nvme", "zero3_offload"]
    assert sorted(shipped_configs()) == names
    assert [check(name).stage for name in names] == [0, 1, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("[1, 2]", "holds no settings"),
        ('{"a": 1, "A": 2}', "the key a twice"),
        ('{\n"bf16": {"enabled": true}\n', "line 3"),
        ('{"a":' * 51 + "1" + "}" * 51, "more than 50 levels"),
        ('{"a":' + "[" * 100_000, "more than 50 levels"),
        ('{"a": "' + "x" * 1_000_001 + '"}', "over 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_config(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UserError, match=message):
        check(str(tmp_path / "ds.json"))


def test_a_missing_config_offers_the_shipped_ones():
    with pytest.raises(UserError, match="does not exist(.|\n)*did you mean zero3"):
        check("zero_3")


def zero(**keys):
    return {"zero_optimization": {"stage": 3, **keys}}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (zero(cpu_offload=True), zero(offload_optimizer={"device": "cpu"})),
        (zero(cpu_offload_params=True), zero(offload_param={"device": "cpu"})),
        (zero(cpu_offload=False), zero()),
        (zero(max_live_parameters=5), zero(stage3_max_live_parameters=5)),
        (
            zero(stage3_gather_fp16_weights_on_model_save=True),
            zero(stage3_gather_16bit_weights_on_model_save=True),
        ),
        (zero(mics_shard_size=-1), zero()),
        ({"zero_optimization": True}, {"zero_optimization": {"stage": 1}}),
        ({"bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}),
        ({"amp": {"enabled": True, "opt_level": "O2"}}, {"fp16": {"enabled": True}}),
        ({"amp": {"enabled": True}, "fp16": {"enabled": False}}, {"fp16": {"enabled": True}}),
        ({"fp16": {"min_loss_scale": 1e-10}}, {"fp16": {"min_loss_scale": 1}}),
        ({"amp": {"enabled": "auto", "opt_level": "auto"}}, {}),
        ({"compile": {"backend": "inductor"}}, {"compile": {}}),
        ({"eigenvalue": {"enabled": False, "max_iter": 50}}, {}),
        ({"compression_training": {"layer_reduction": {"enabled": False}}}, {}),
        (
            {"optimizer": {"params": {"max_grad_norm": 2}}},
            {"optimizer": {"params": {}}, "gradient_clipping": 2},
        ),
    ],
    ids=json.dumps,
)
def test_an_old_spelling_is_translated_with_one_notice(old, new):
    ds = check(old)
    assert (ds.tree, len(ds.notices)) == (new, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"gradient_cliping": 1},
            "gradient_cliping is not a DeepSpeed key; did you mean gradient_clipping",
        ),
        ({"invented": "auto"}, "invented is not a DeepSpeed key"),
        (
            zero(offload_param={"devise": "auto"}),
            "did you mean zero_optimization.offload_param.device",
        ),
        ({"overlap_comm": True}, "did you mean zero_optimization.overlap_comm"),
        ({"torch_autocast": {"enabeld": True}}, "did you mean torch_autocast.enabled"),
        ({"tensorboard": {"enabeld": True}}, "did you mean tensorboard.enabled"),
        ({"tensor_parallel": {"autotp_sise": 2}}, "did you mean tensor_parallel.autotp_size"),
        (
            {"train_batch_size": "BATCH"},
            'train_batch_size is "BATCH", but should be a valid integer',
        ),
        (zero(stage=4), "less than or equal to 3"),
        ({"optimizer": "adam"}, "should be a section"),
        ({"eigenvalue": {"enabled": True}}, "eigenvalue is switched on"),
        (
            {"compression_training": {"a": {"b": {"enabled": True}}}},
            "compression_training is switched on",
        ),
        (zero(cpu_offload=True, offload_optimizer={"device": "nvme"}), "they differ"),
        ({"pipeline": {"stages": 4}}, "pipeline parallelism"),
        ({"expert_parallel": {"enabled": True, "top_k": 1}}, "how tokens are routed"),
        (zero(zenflow={}), "ZenFlow"),
        (zero(offload_optimizer={"device": "cpu", "ratio": 0.5}), "ratio is 0.5"),
        (zero(stage=2, offload_optimizer={"device": "nvme"}), "needs stage 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_key(config, message):
    with pytest.raises(UserError, match=message):
        check(config)


@pytest.mark.deepspeed
def test_the_schema_has_the_keys_of_deepspeeds_own_models():
    from deepspeed.compile.config import CompileConfig
    from deepspeed.runtime import config, precision_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    def paths(model, prefix):
        for name, field in model.model_fields.items():
            path = f"{prefix}.{field.alias or name}"
            kinds = (field.annotation, *typing.get_args(field.annotation))
            inner = [k for k in kinds if isinstance(k, type) and issubclass(k, pydantic.BaseModel)]
            yield from paths(inner[0], path) if inner and path not in ours else [path]

    models = {
        "zero_optimization": DeepSpeedZeroConfig,
        "bf16": precision_config.DeepSpeedBF16Config,
        "fp16": precision_config.DeepSpeedFP16Config,
        "compile": CompileConfig,
    }
    ours = {path for path, _ in leaves({name: SCHEMA[name] for name in models})}
    theirs = {path for name, model in models.items() for path in paths(model, name)}
    old = {*legacy._RENAMED, *legacy._REPLACED, *legacy._NO_EFFECT, *legacy._REMOVED}
    assert ours == theirs - old
    assert set(config._REMOVED_TOP_LEVEL_CONFIG_KEYS) <= old | {"amp"}
