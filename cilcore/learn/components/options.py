"""Option types that several components share. Their bounds reject mistyped values at submission."""

from typing import Annotated

from pydantic import Field

from cilcore.learn.parts import Temperature as Temperature
from cilcore.learn.parts import Weight as Weight
from cilcore.spec.fields import omit_from_key_if

LearningRate = Annotated[float, Field(gt=0, le=1e6)]
LastRelu = Annotated[bool, omit_from_key_if(True)]
"""Whether the network ends in a ReLU. Without it features can be negative, as LUCIR's cosine head requires."""
