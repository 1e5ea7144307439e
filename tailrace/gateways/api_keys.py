"""Bearer tokens."""

import hmac


class ApiKeys:
    """Checks an Authorization header against --api-key. With no keys, everybody is admitted."""

    def __init__(self, keys: list[str]) -> None:
        self._credentials = [f"bearer {key}".encode() for key in keys]

    def admit(self, authorization: bytes) -> bool:
        given = authorization[:7].lower() + authorization[7:]
        return not self._credentials or any(hmac.compare_digest(given, wanted) for wanted in self._credentials)
