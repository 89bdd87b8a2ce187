"""The page as its user handles it, and what the scripted model says there."""

from playwright.sync_api import expect

THOUGHT = "Seventeen twenties make 340, and three more seventeens add 51."
ANSWER = "It is **391**. 你好\n\n```python\nprint(17*23)\n```"
HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
OPENING = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
SCRIPT = {
    f"17*23?{OPENING}": f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>",
    f"HTML{OPENING}": f"<b>So</b>\n</think>\n\n{HOSTILE}<|im_end|>",
    OPENING: "Hm.\n</think>\n\nI see. Tell me more.<|im_end|>",
    "</think>\n\n": "About 400.<|im_end|>",
}
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


class Chat:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".said")
        self.replies = page.locator(".assistant")
        self.titles = page.locator("#list a")
        self.state = page.get_by_role("status")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def click(self, name, within=None):
        self.button(name, within).click()

    def say(self, text):
        self.box.fill(text)
        self.click("Send")
        expect(self.box).to_have_value("")

    def finished(self):
        """The last reply, once it has ended."""
        expect(self.replies.last).to_have_attribute("aria-busy", "false")
        return self.replies.last

    def ask(self, text):
        self.say(text)
        return self.finished()

    def sent_by(self, action):
        """The body of the chat request that `action` causes."""
        with self.page.expect_request("**/v1/chat/completions") as caught:
            action()
        return caught.value.post_data_json

    def set(self, **fields):
        self.click("Settings")
        for name, value in fields.items():
            self.page.locator(f"#settings [name={name}]").fill(str(value))
        self.click("Done")

    def pick(self, model):
        self.page.get_by_label("Model").select_option(model)

    def row(self, title):
        row = self.page.locator(".row", has_text=title)
        row.hover()
        return row

    def download(self, name, within=None):
        with self.page.expect_download() as caught:
            self.click(name, within)
        return caught.value.path().read_text()

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def second_tab(self):
        page = self.page.context.new_page()
        page.goto(self.page.url)
        return Chat(page)
