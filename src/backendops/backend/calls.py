"""Part of a stored format: pickles written by version 0.2.0 name `DropoutMask` in this module."""

from .dropout import DropoutMask as DropoutMask
