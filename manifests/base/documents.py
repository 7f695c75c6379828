"""The base model and the field types of every JSON document."""

from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    FailFast,
    GetPydanticSchema,
    PlainSerializer,
)

from manifests.base.text import from_json_text, to_json_text

Key = TypeVar("Key")
Item = TypeVar("Item")

Text = Annotated[
    str,
    AfterValidator(from_json_text),
    PlainSerializer(to_json_text, return_type=str, when_used="json"),
]
# Validation stops at the first bad item, or a damaged document could yield gigabytes of errors.
# pydantic 2.13 refuses FailFast() on a dict, and it is unhashable, so a union cannot hold it.
FAIL_FAST = GetPydanticSchema(lambda source, handler: {**handler(source), "fail_fast": True})
StoredList = Annotated[list[Item], FailFast()]
StoredDict = Annotated[dict[Key, Item], FAIL_FAST]


class Model(BaseModel):
    # A command uses few of the models; building them all would double its start-up.
    model_config = ConfigDict(defer_build=True, frozen=True)
