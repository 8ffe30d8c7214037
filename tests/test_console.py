"""The console in a real browser, and the routes that it alone needs."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests import oracle
from tests.browsers import chromium
from tests.servers import TOKEN, Server, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PROMPT = "Tell me about dogs."

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, server):
    """Opens the console. The test fails on a script's error, or a request to anywhere else."""
    context, problems = browser.new_context(), []

    def visit(url=server.url, token=None, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(f"{url}/") or problems.append(r.url))
        page.on("dialog", lambda d: d.accept() if d.type == "confirm" else problems.append(d))
        page.goto(url)
        if token:
            sign_in(page, token)
            expect(button(page, "Sign out")).to_be_visible()
        return page

    yield visit
    context.close()
    server.admin.delete("/admin/adapters/mine")
    assert not problems


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def cell(page, name, column):
    row = page.locator("tr", has=button(page, f"Plot {name}"))
    return row.locator(f"[data-label={column}]")


def sign_in(page, token):
    page.get_by_label("Admin token or API key").fill(token)
    page.keyboard.press("Enter")


def ask(page, tokens=12):
    expect(page.get_by_role("checkbox", name="dora")).to_be_checked()
    page.get_by_label("Tokens").fill(str(tokens))
    page.get_by_label("Prompt").fill(PROMPT)
    page.keyboard.press("Control+Enter")


def answers(page, count):
    expect(page.locator("article[aria-busy=false]")).to_have_count(count)
    return page.locator("article .text").all_text_contents()


def load(page, source):
    page.get_by_text("Load or upload an adapter").click()
    page.locator("#load").get_by_label("Name").fill("mine")
    page.get_by_label("Source").fill(str(source))
    page.keyboard.press("Enter")


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {target}")


def test_one_prompt_streams_through_the_base_and_the_chosen_adapters(visit, server):
    page = visit()
    page.get_by_role("checkbox", name="lora").uncheck()
    ask(page, tokens=40)
    request = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 40}
    expected = [server.generate(adapter=name, **request)["text"] for name in (None, "dora", "wide")]
    assert answers(page, 3) == expected
    assert len(set(expected)) == 3
    expect(page.locator("#answers")).to_contain_text(re.compile(r"tokens · [\d.]+ tokens/s"))
    assert len({card.bounding_box()["y"] for card in page.locator("article").all()}) == 1
    expect(page.locator("#admin")).to_be_hidden()

    ask(page, tokens=5000)
    expect(page.locator("article .error").first).to_contain_text("5000")


def test_stop_ends_the_requests(visit):
    page = visit()
    page.route("**/generate", lambda route: None)  # Never answered.
    ask(page)
    button(page, "Stop").click()
    assert answers(page, 4) == [""] * 4
    expect(page.locator("article").first).to_contain_text("stopped")
    expect(button(page, "Generate")).to_be_visible()


def test_an_operator_loads_merges_plots_unloads_and_uploads(visit, server, adapter_dir):
    page = visit(token=TOKEN)
    expect(button(page, "Unload dora")).to_be_disabled()
    load(page, adapter_dir / "dora")
    expect(cell(page, "mine", "Kind")).to_have_text("DoRA r8")
    expect(cell(page, "mine", "Residency")).to_have_text("device")
    server.generate(prompt="a", adapter="mine", max_tokens=7, ignore_eos=True)
    for action, mode in {"Merge": "merged", "Unmerge": "unmerged"}.items():
        button(page, f"{action} mine").click()
        expect(cell(page, "mine", "Mode")).to_have_text(mode)
        assert server.admin.get("/admin/adapters/mine").json()["mode"] == mode
    tokens = server.metric("doraserve_generated_tokens_total", adapter="mine")
    expect(cell(page, "mine", "Tokens")).to_have_text(f"{tokens:,.0f}")

    button(page, "Plot mine").click()
    analysis = server.admin.get("/admin/adapters/mine/analysis").json()
    expect(page.locator("#plot-caption")).to_contain_text(f"{analysis['correlation']:+.2f}")
    for axis, figure, sign in (("cx", "direction_change", 1), ("cy", "magnitude_change", -1)):
        places = [sign * float(c.get_attribute(axis)) for c in page.locator("circle").all()]
        values = [module[figure] for module in analysis["modules"]]
        assert sorted(range(14), key=places.__getitem__) == sorted(
            range(14), key=values.__getitem__
        )

    button(page, "Unload mine").click()
    expect(button(page, "Plot mine")).to_have_count(0)
    assert server.admin.get("/admin/adapters/mine").status_code == 404
    page.locator("#upload").get_by_label("Name").fill("mine")
    page.get_by_label("Files").set_input_files([*(adapter_dir / "lora").iterdir()])
    button(page, "Upload").click()
    expect(cell(page, "mine", "Kind")).to_have_text("LoRA r3")


def test_output_warnings_and_errors_stay_text(visit, adapter_dir, tmp_path):
    folder = shutil.copytree(adapter_dir / "dora", tmp_path / "adapter")
    oracle.edit_config(folder, base_model_name_or_path=MARKUP)
    page = visit(token=TOKEN)
    load(page, folder)
    expect(page.locator("#adapters")).to_contain_text(f"trained on {MARKUP}")
    # A random model cannot be made to say this.
    events = [{"text": MARKUP, "token_ids": [1], "mode": MARKUP}, {"error": {"message": MARKUP}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/generate", lambda route: route.fulfill(body=body))
    ask(page)
    assert answers(page, 4) == [MARKUP] * 4
    expect(page.locator("article .error").first).to_have_text(MARKUP)
    assert page.locator("main img, main b").count() == 0


def test_it_works_by_keyboard_on_a_narrow_screen(visit, server, adapter_dir):
    server.load("mine", adapter_dir / "wide").raise_for_status()
    page = visit(width=340)
    tab_to(page, page.get_by_label("Admin token or API key"))
    page.keyboard.type(f"{TOKEN}\n")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.keyboard.type(PROMPT)
    tab_to(page, page.get_by_role("checkbox", name="dora"))
    page.keyboard.press("Space")
    tab_to(page, button(page, "Generate"))
    page.keyboard.press("Enter")
    assert all(answers(page, 3))
    for name in ("Plot mine", "Merge mine"):
        tab_to(page, button(page, name))
        page.keyboard.press("Enter")
    expect(button(page, "Unmerge mine")).to_be_focused()
    expect(page.locator("circle")).to_have_count(3)
    tab_to(page, page.locator("summary"))
    page.keyboard.press("Enter")
    expect(page.get_by_label("Source")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_wrong_token_is_refused(visit):
    page = visit()
    sign_in(page, "wrong")
    expect(page.locator("#notice")).to_contain_text("does not accept")
    expect(page.locator("#admin")).to_be_hidden()


def test_with_an_api_key(visit, base, adapter_dir, tmp_path):
    env = {"DORASERVE_API_KEY": "key"}
    flags = ["--adapter-dir", adapter_dir, "--kernels", "torch"]
    with Server(base, tmp_path, *flags, env=env) as guarded:
        page = visit(guarded.url)
        expect(page.locator("#notice")).to_contain_text("Sign in with the API key")
        for token in ("key", TOKEN):
            sign_in(page, token)
            expect(page.get_by_label("Prompt")).to_be_focused()
            ask(page)
            assert all(answers(page, 4))
            expect(page.locator("#admin")).to_be_visible(visible=token == TOKEN)
            button(page, "Sign out").click()


def test_the_page_has_a_strict_policy(server):
    policy = server.client.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy
    assert server.client.get("/static/console.py").json()["error"]["code"] == "no_such_route"


def test_traffic_counts_requests_and_tokens(server):
    def counts():
        return server.admin.get("/admin/traffic").json()["adapters"].get("lora", {})

    before = counts()
    server.generate(prompt=[5, 6, 7], adapter="lora", max_tokens=4, ignore_eos=True)
    after = wait_until(lambda: (now := counts()) != before and now)
    added = {name: count - before.get(name, 0) for name, count in after.items()}
    assert added == {"requests": 1, "prompt_tokens": 3, "generated_tokens": 4}
    assert server.client.get("/admin/traffic").status_code == 401
