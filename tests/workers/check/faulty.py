"""Plugins with one fault each. `verdict` is a pattern for what the check must say."""

import json

from tailrace import Content, Formatter, Parser, Reasoning


class FirstToken(Formatter):
    name, verdict = "first-token", "loses the word 'badger'"

    def format(self, delta):
        return json.dumps({"text": delta.tokens[0].text}) + "\n"


class FirstId(Formatter):
    name, verdict = "first-id", "loses the id of the token 'badger'"

    def format(self, delta):
        return f"{delta.token_ids[0]}\n"


class EachToken(Formatter):
    name, verdict = "each-token", "repeats the word 'walnut'"

    def format(self, delta):
        return "".join(f"data: {delta.text}\n\n" for _ in delta.token_ids)


class AllSoFar(Formatter):
    name, verdict = "all-so-far", "repeats the word 'walnut'"
    text = ""

    def format(self, delta):
        self.text += delta.text
        return self.text


class DropsLastText(Formatter):
    name, verdict = "drops-last-text", "loses"

    def format(self, delta):
        return "[DONE]" if delta.finish_reason else delta.text


class Strips(Formatter):
    name, verdict = "strips", "text in the field text"

    def format(self, delta):
        return json.dumps({"text": delta.text.strip()}) + "\n"


class DecodesBytes(Formatter):
    name, verdict = "decodes-bytes", "loses characters"

    def format(self, delta):
        return b"".join(token.bytes for token in delta.tokens if not token.special).decode(errors="replace")


class NeverFlushes(Formatter):
    name, verdict = "never-flushes", "loses the word"
    held = ""

    def format(self, delta):
        ready, stop, self.held = (self.held + delta.text).rpartition(".")
        return ready + stop


class Cursor(Formatter):
    name, verdict = "cursor", "never finishes"

    def start(self):
        self.tokens, self.cursor = [], 0

    def format(self, delta):
        self.tokens += delta.tokens
        self.cursor += 1
        is_last = delta.finish_reason and self.cursor == len(self.tokens)
        return json.dumps({"generated_text": "".join(token.text for token in self.tokens)}) if is_last else ""


class SkipsEmpty(Formatter):
    name, verdict = "skips-empty", "never finishes: 'stop'"

    def format(self, delta):
        return json.dumps({"text": delta.text, "reason": delta.finish_reason}) + "\n" if delta.text else None


class EndsEachToken(Formatter):
    name, verdict = "ends-each-token", "repeats its ending: 'done'"

    def format(self, delta):
        return "".join(f"data: {json.dumps(t.text)}\n\n" + "[DONE]" * bool(delta.finish_reason) for t in delta.tokens)


class Raises(Formatter):
    name, verdict = "raises", "fails: .*too many values"

    def format(self, delta):
        (token,) = delta.tokens
        return token.text


class WholeTags(Parser):
    name, kind, verdict = "whole-tags", "reasoning", "content"
    is_inside = False

    def feed(self, text):
        self.is_inside = "<think>" in text or (self.is_inside and "</think>" not in text)
        return [(Reasoning if self.is_inside else Content)(text.replace("<think>", "").replace("</think>", ""))]


class KeepsHeld(Parser):
    name, kind, verdict = "keeps-held", "reasoning", "loses text that has no tag"
    markers = ("<think>", "</think>")
    held = ""

    def feed(self, text):
        self.held += text
        ready, self.held = self.held[:-7], self.held[-7:]
        return [Content(ready)]


class OnTheClass(Formatter):
    name, verdict, texts = "on-the-class", "gives one request another's word", []

    def format(self, delta):
        self.texts.append(delta.text)

    def finish(self, usage):
        text = "".join(self.texts)
        self.texts.clear()
        return text


class RequestOnTheClass(Formatter):
    name, verdict = "request-on-the-class", "gives one request another's id"

    def start(self):
        type(self).shared_id = self.request.id

    def format(self, delta):
        return json.dumps({"id": self.shared_id, "text": delta.text}) + "\n"


class OneBuffer(Formatter):
    name, verdict, held = "one-buffer", "mixes two choices' words", ""

    def format(self, delta):
        self.held += delta.text
        if "." in self.held or delta.finish_reason:
            sentence, self.held = self.held, ""
            return sentence
        return None


class ParserOnTheClass(Parser):
    name, kind, verdict, texts = "parser-on-the-class", "reasoning", "mixes up the content of two requests", []

    def feed(self, text):
        self.texts.append(text)
        return []

    def finish(self):
        text = "".join(self.texts)
        self.texts.clear()
        return [Content(text)]
