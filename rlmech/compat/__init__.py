"""Every use of another library's private API, each with its reason and a contract test."""
