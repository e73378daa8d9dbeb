"""Run llama.cpp's converter on each folder that is named, in one process. Each gets a theirs.gguf.

It knows a pre-tokenizer by a hash of the real vocabulary's ids, and reads Gemma's from SentencePiece's own file. The
stand-ins have neither, so those two steps are replaced.
"""

import sys
from pathlib import Path

import gguf
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from conversion.base import TextModel


def pieces(self):
    if "▁" not in (self.dir_model / "tokenizer.json").read_text(encoding="utf-8"):
        raise FileNotFoundError
    tokens, scores, types = map(list, zip(*gguf.LlamaHfVocab(self.dir_model).all_tokens(), strict=True))
    padding = range(len(tokens), self.hparams["vocab_size"])
    tokens += [f"[PAD{index}]".encode() for index in padding]
    return tokens, scores + [-1e4] * len(padding), types + [gguf.TokenType.UNUSED] * len(padding)


real_name = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda self, tokenizer: real_name(self, tokenizer) if len(tokenizer) > 999 else "gpt-2"
TextModel._create_vocab_sentencepiece = pieces
TextModel._set_vocab_glm = TextModel._set_vocab_gpt2  # which only adds the roles of GLM's own tokens

for folder in map(Path, sys.argv[1:]):
    architecture = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
    converter = get_model_class(architecture)
    converter.no_mtp = "mtp_num_hidden_layers" not in (folder / "config.json").read_text(encoding="utf-8")
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf", eager=True).write()
