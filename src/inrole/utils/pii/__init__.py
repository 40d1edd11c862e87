"""Redaction of personally identifiable information (PII): contact details, payment details and credentials."""

from inrole.utils.pii.redaction import PLACEHOLDER, REDACTED_KINDS, redact_pii, redact_values

__all__ = ["PLACEHOLDER", "REDACTED_KINDS", "redact_pii", "redact_values"]
