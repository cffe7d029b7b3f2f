"""Checks that a request's result does not depend on how it was scheduled."""

from loopserve.verify.report import ArmResult, Report
from loopserve.verify.run import verify
from loopserve.verify.suite import Settings

__all__ = ["ArmResult", "Report", "Settings", "verify"]
