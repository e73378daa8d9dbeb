"""What published files of DeepSeek and GLM have, and ours do not."""

import gguf
import pytest
import torch

from tests.gguf.helpers import exported, load, logits, rewritten, values, write_model

F32, Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0


def test_packed_stacks_of_heads_are_widened(tmp_path):
    folder = write_model(tmp_path, "glm4_moe_lite", qk_nope_head_dim=32)
    dense = exported(folder, tmp_path / "dense.gguf", dtype="float32")

    def packed(_, tensors):
        for name in [name for name in tensors if "attn_k_b" in name or "attn_v_b" in name]:
            tensors[name] = Q8_0, gguf.quants.quantize(tensors[name][1], Q8_0)

    def unpacked(_, tensors):
        tensors |= {name: (F32, values(tensor).numpy()) for name, tensor in tensors.items()}

    path = rewritten(dense, tmp_path / "packed.gguf", packed)
    actual = logits(load(path, dtype=torch.float32))
    assert torch.equal(actual, logits(load(rewritten(path, tmp_path / "unpacked.gguf", unpacked))))
    assert not torch.equal(actual, logits(load(dense)))


def test_the_next_token_layer_is_left_out(file_of, tmp_path):
    def with_layer(keys, tensors):
        keys |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
        tensors |= {name.replace("blk.1.", "blk.2."): tensor for name, tensor in tensors.items()}
        tensors["blk.2.nextn.eh_proj.weight"] = F32, torch.ones(64, 128).numpy()

    path = rewritten(file_of("glm4_moe_lite"), tmp_path / "longer.gguf", with_layer)
    assert torch.equal(logits(load(path)), logits(load(file_of("glm4_moe_lite"))))


@pytest.mark.parametrize(("experts", "groups", "kept"), [(256, 8, 4), (12, 1, 1)])
def test_a_file_that_names_no_groups_has_v3s_if_it_has_as_many_experts(tmp_path, experts, groups, kept):
    def without(keys, _):
        del keys["deepseek2.expert_group_count"], keys["deepseek2.expert_group_used_count"]

    settings = {"n_routed_experts": experts, "num_experts_per_tok": 8, "n_group": groups, "topk_group": kept}
    path = exported(write_model(tmp_path / "model", "deepseek_v3", **settings), tmp_path / "model.gguf")
    assert torch.equal(logits(load(rewritten(path, tmp_path / "earlier.gguf", without))), logits(load(path)))


@pytest.mark.parametrize(
    ("absent", "line"),
    [
        ("deepseek2.attention.key_length_mla", "first layout of latent attention"),
        ("deepseek2.rope.scaling.yarn_log_multiplier", "without mscale_all_dim"),
        ("blk.1.exp_probs_b.bias", "as in DeepSeek-V2"),
    ],
)
def test_other_forms_of_deepseek2_are_refused(file_of, tmp_path, absent, line):
    def without(keys, tensors):
        del (keys if absent in keys else tensors)[absent]

    with pytest.raises(ValueError, match=line):
        load(rewritten(file_of("deepseek_v3"), tmp_path / "other.gguf", without))
