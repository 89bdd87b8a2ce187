"""Saves, restores and erases slots during the soak, and knows what each file must hold."""

import random
from collections import Counter
from pathlib import Path

from slotwise.cache import slot_file

NAMES = [f"{letter}.bin" for letter in "abcd"]


class SlotUser:
    """Its methods raise AssertionError when something is lost."""

    def __init__(self, server, folder: Path, n_slots: int, seed: int):
        self._http, self._folder, self._slots = server.http, folder, range(n_slots)
        self._rng = random.Random(seed)
        self._saved = {}  # each file's tokens
        self.counts = Counter()

    def act(self):
        """One action on a slot that others are using too."""
        slot, name = self._rng.choice(self._slots), self._rng.choice(NAMES)
        action = self._rng.choice(["save", "restore", "erase"])
        if action == "erase":
            assert (reply := self._post(slot, "erase")).status_code == 200, reply.text
        elif action == "restore" and self._saved.get(name):
            self._restore(slot, name)
        elif (tokens := self._save(slot, name)) is not None:
            assert tokens or not self._saved.get(name), f"{name} was emptied"
            self._saved[name] = tokens

    def contents(self):
        """What each slot holds."""
        held = []
        for slot in self._slots:
            (self._folder / "probe").unlink(missing_ok=True)
            held.append(self._save(slot, "probe"))
        return held

    def check_files(self):
        for name, tokens in self._saved.items():
            assert self._tokens(name) == tokens, f"{name} has changed"
            self._restore(0, name)
        assert not list(self._folder.glob("*.part")), "a temporary file was left"

    def _save(self, slot, name):
        """None if it is refused, because the slot is empty."""
        reply = self._post(slot, "save", name)
        if reply.status_code == 400 and "is empty" in reply.text:
            assert self._tokens(name) == self._saved[name], f"{name} has changed"
            return None
        assert reply.status_code == 200, reply.text
        tokens = self._tokens(name)
        assert len(tokens) == reply.json()["n_saved"]
        return tokens

    def _restore(self, slot, name):
        reply = self._post(slot, "restore", name)
        assert reply.json().get("n_restored") == len(self._saved[name]), reply.text

    def _post(self, slot, action, name=None):
        self.counts[f"slot {action}s"] += 1
        return self._http.post(f"/slots/{slot}?action={action}", json={"filename": name})

    def _tokens(self, name):
        with (self._folder / name).open("rb") as file:
            return slot_file.read_header(file).tokens
