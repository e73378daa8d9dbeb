"""OpenAI's embeddings."""

import base64
import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from torch import Tensor

from ..embeddings import Embedder, Text
from ..generation import Engine
from .errors import ApiError
from .protocol import Strict, at_most, prompts_in

MAX_INPUTS = 2048
MAX_INPUT_TOKENS = 300_000  # of all the inputs. Both limits are OpenAI's.


class EmbeddingsBody(Strict):
    input: Annotated[list[Any], BeforeValidator(lambda given: at_most(MAX_INPUTS, prompts_in(given)))]
    model: str | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None  # as sentence-transformers has it
    user: str | None = None

    def texts(self, engine: Engine, embedder: Embedder) -> list[Text]:
        """This tokenises. As at OpenAI, an input that is too long is refused."""
        texts = []
        tokens = 0
        try:
            embedder.check_dimensions(self.dimensions)
            prompt = embedder.settings.prompt(self.prompt_name)
            for given in self.input:
                if isinstance(given, str):
                    engine.check_text(given)
                    text = embedder.encode(given, prompt)
                else:
                    text = Text(engine.checked_ids(given))
                texts.append(embedder.checked(text))
                tokens += len(text.ids)
                if tokens > MAX_INPUT_TOKENS:
                    raise ValueError(f"the inputs are past the limit of {MAX_INPUT_TOKENS:,} tokens in all")
        except (ValueError, IndexError) as error:
            field = str(error).partition(" ")[0]
            raise ApiError(400, str(error), field if field in self.model_fields_set else "input") from None
        return texts

    def response(self, vectors: list[Tensor], model: str, tokens: int) -> str:
        """Other threads run between the vectors, as each is written only when the encoder comes to it."""
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json.dumps({"object": "list", "data": data, "model": model, "usage": usage}, default=self._written)

    def _written(self, vector: Tensor) -> list[float] | str:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
