"""What every JSON document is made of."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainSerializer

from manifests.base.text import from_json_text, to_json_text

Text = Annotated[
    str,
    AfterValidator(from_json_text),
    PlainSerializer(to_json_text, return_type=str, when_used="json"),
]


class Model(BaseModel):
    # A command uses few of the models; building them all would double its start-up.
    model_config = ConfigDict(defer_build=True, frozen=True)
