"""Constructs for the code of a node. A step is an expression over `at`, which says where it is, and `last`."""

from tests.programs.program import Part, Raised, construct


def label(word):
    return f'f"{{at}}:{word}"'


def function(place, *parts):
    """Define a function of `at` that takes these steps in turn, or else some random ones."""
    if not parts:
        count = place.random.randint(1, min(place.size, 3))
        parts = [each.make("step") for each in place.split(count)]
    name = place.name("f")
    lines = [f"    v{n} = last = see({label(f'{name}.{n}')}, {part.code})" for n, part in enumerate(parts)]
    values = ", ".join(f"v{n}" for n in range(len(parts)))
    place.define(f'{place.either("def", "async def")} {name}(at, last=""):', *lines, f"    return join({values})")

    def expect(expected, at, _):
        last, every = set(), set()
        for n, part in enumerate(parts):
            last = expected.values[f"{at}:{name}.{n}"] = part.expect(expected, at, last)
            every |= last
        return every

    return Part(name, expect)


def failing_once(place):
    """A function that fails when its work is done, the first time."""
    return function(place, place.make("step"), own_error(place))


def called(place, part):
    return Part(f"{place.either('', 'await ')}{part.code}(at)", part.expect)


def calling(place, tool, word, text="last"):
    arguments = f'{{"label": {label(word)}' + (f', "text": {text}}}' if text else "}")
    plain = f"{tool}({label(word)}{f', {text}' if text else ''})"
    return place.either(plain, f"await {tool}.ainvoke({arguments})")


def word_for(place, usual):
    """The end of a step's label, which says whether the step fails."""
    return place.name("failing" if place.must_fail else "flaky" if place.may_fail and place.chance(0.1) else usual)


def giving(word, value=lambda expected, label, last: {label}):
    """The `expect` of one step."""

    def expect(expected, at, last):
        if word.startswith(("failing", "rejected", "expired")):
            raise Raised(f"{at}:{word}")
        return value(expected, f"{at}:{word}", last)

    return expect


def writing(word):
    def value(expected, label, last):
        return expected.write(label, {"edited"} if word.startswith("edited") else last)

    return giving(word, value)


# Single calls


@construct("step", 3, can_fail=True)
def write(place):
    tool = place.random.choice(["mail", "charge", "book", "reserve", *["post"] * place.is_async])
    word = word_for(place, "lost" if place.may_wait and tool != "reserve" and place.chance(0.15) else tool)
    return Part(calling(place, "mail" if tool == "reserve" and tool not in word else tool, word), writing(word))


@construct("step", 3, can_fail=True, when=lambda place: place.may_wait)
def gated(place):
    word = place.name(place.random.choice(["rejected", "expired"] if place.must_fail else ["approved", "edited"]))
    return Part(calling(place, "offer" if word.startswith("expired") else "refund", word), writing(word))


@construct("step", 1, can_fail=True)
def read(place):
    word = word_for(place, "read")
    return Part(calling(place, place.either("look", "peek"), word, text=None), giving(word))


@construct("step", 2, can_fail=True)
def model(place):
    word = word_for(place, "reply")
    return Part(f"{place.either('call_model', 'await acall_model')}(writer, {label(word)})", giving(word))


@construct("step", 1.5, can_fail=True)
def langchain_tool(place):
    is_gated = place.is_async and place.may_wait and not place.must_fail and place.chance(0.4)
    word = place.name(place.random.choice(["approved", "edited"])) if is_gated else word_for(place, "fax")
    method = f"await {'wire' if is_gated else 'fax'}.ainvoke" if place.is_async else "fax.invoke"
    return Part(f'{method}({{"label": {label(word)}, "text": last}})', writing(word))


@construct("step", 1)
def langchain_model(place):
    word = place.name("reply")
    return Part(
        place.either("writer.invoke({}).text", "(await writer.ainvoke({})).text").format(label(word)), giving(word)
    )


@construct("step", 0.5, when=lambda place: place.is_alone and not place.program.has_change)
def model_told_the_time(place):
    return _told_the_time(place, place.either("call_model(writer, {})", "await acall_model(writer, {})"))


@construct("step", 0.5, when=lambda place: place.is_alone and not place.program.has_change)
def langchain_model_told_the_time(place):
    return _told_the_time(place, place.either("writer.invoke({}).text", "(await writer.ainvoke({})).text"))


def _told_the_time(place, asking):
    word = place.name("reply")
    prompt = f'f"{{at}}:{word} at {{time.time()}}"'
    place.program.has_change = None  # New code beside it would leave in doubt which recorded call it means.

    def expect(expected, at, last):
        expected.tells_time = True
        return giving(word)(expected, at, last)

    return Part(asking.format(prompt), expect)


@construct("step", 1.5, when=lambda place: place.may_wait)
def question(place):
    word = place.name("question")
    return Part(f"interrupt({label(word)})", giving(word))


@construct("step", 0.7, can_fail=True, when=lambda place: place.must_fail or place.may_fail)
def own_error(place):
    word = place.name("failing" if place.must_fail else "flaky")
    return Part(f"check({label(word)})", giving(word, lambda *_: set()))


@construct("step", 0.5, nests=True)
def same_call_twice(place):
    word = place.name("twice")
    ringing = Part(calling(place, "ring", word, '""'), lambda expected, at, _: writing(word)(expected, at, set()))
    thinking = Part(f"{place.either('call_model', 'await acall_model')}(writer, {label(word)})", giving(word))
    return called(place, function(place, *[place.random.choice([ringing, thinking])] * 2))


# Steps around other steps


def together(*parts):
    return lambda expected, at, last: set().union(*(part.expect(expected, at, last) for part in parts))


@construct("step", 4, nests=True, when=lambda place: place.size > 1)
def parallel(place):
    """With `gather`, or in threads."""
    in_threads = not place.is_async or place.chance(0.3)
    places = place.but(is_alone=False, is_async=not in_threads).split(2)
    # A read takes longer than its record does, so when the node runs again the branches go in another order.
    branches = [
        function(each, read(each), each.make("step")) if each.chance(0.5) else function(each) for each in places
    ]
    if not place.is_async:
        return Part(f"join(*in_threads(at, {', '.join(each.code for each in branches)}))", together(*branches))
    begun = (f"asyncio.to_thread({each.code}, at)" if in_threads else f"{each.code}(at)" for each in branches)
    return Part(f"join(*await asyncio.gather({', '.join(begun)}))", together(*branches))


def twice(part, ends=(".0", ".1")):
    return lambda expected, at, last: set().union(*(part.expect(expected, at + end, last) for end in ends))


@construct("step", 2.5, nests=True, can_fail=True)
def langgraph_task(place):
    is_twice = place.size > 1 and not place.must_fail and place.chance(0.4)
    has_retry = place.may_fail and place.chance(0.3)
    inner = place.but(size=place.size // (1 + is_twice), is_single=place.is_single and not is_twice)
    body = failing_once(inner) if has_retry and not place.must_fail else function(inner)
    place.define(f"{(name := place.name('t'))} = task({'retry_policy=RETRY' * has_retry})({body.code})")
    if not is_twice:
        return Part(place.either(f"{name}(at).result()", f"await {name}(at)"), body.expect)
    both = f'{name}(at + ".0"), {name}(at + ".1")'
    code = place.either(f"join(*[each.result() for each in ({both})])", f"join(*await asyncio.gather({both}))")
    return Part(code, twice(body))


def invoking(place, kind, call, **changes):
    """Once, or twice in a row. `call` makes the expression from a name and a place."""
    if place.size < 2 or place.must_fail or place.chance(0.7):
        part = place.make(kind, **changes)
        return Part(call(part.code, "at"), part.expect)
    part = place.make(kind, size=place.size // 2, is_single=False, **changes)
    return Part("join({}, {})".format(*(call(part.code, f'at + ".{n}"') for n in (0, 1))), twice(part))


@construct("step", 2, nests=True, can_fail=True)
def invoked_subgraph(place):
    form = place.either('{}.invoke({{"task": {}}})["output"]', '(await {}.ainvoke({{"task": {}}}))["output"]')
    return invoking(place, "graph", form.format, sync_only=not place.is_async)


@construct("step", 3, nests=True, can_fail=True)
def invoked_definition(place):
    form = place.either("said({}.invoke({}))", "said(await {}.ainvoke({}))")
    return invoking(place, "definition", form.format, sync_only=False)


@construct("step", 2, nests=True)
def caught_failure(place):
    body, word = function(place.but(must_fail=True, may_fail=False)), place.name("instead")
    place.define(
        f"{place.either('def', 'async def')} {(name := place.name('catching'))}(at):",
        "    try:",
        f"        return {called(place, body).code}",
        "    except FAILURES:",
        f"        return {calling(place, 'mail', word, repr(''))}",
    )

    def expect(expected, at, last):
        try:
            body.expect(expected, at, last)
        except Raised as failure:
            if ":failing" in str(failure):
                expected.handlers[str(failure)] = f"{at}:{word}"
        return writing(word)(expected, at, set())

    return called(place, Part(name, expect))


@construct("step", 1, when=lambda place: place.is_async and place.may_wait)
def gather_left_behind(place):
    """The rejection ends the `gather`. The other call need not be asked about, but if it is approved it must run."""
    refused, left = place.name("rejected"), place.name("approved")
    both = ", ".join(calling(place, "refund", word, repr("")).removeprefix("await ") for word in (refused, left))
    place.define(
        f"async def {(name := place.name('leaving'))}(at):",
        "    try:",
        f"        await asyncio.gather({both})",
        "    except FAILURES:",
        '        return ""',
    )

    def expect(expected, at, last):
        expected.optional |= writing(left)(expected, at, set())
        return set()

    return called(place, Part(name, expect))


@construct("step", 0.5, nests=True)
def careless_except(place):
    """It would swallow one of Waypost's stops."""
    body = function(place.but(may_fail=False, may_wait=False))
    place.define(
        f"{place.either('def', 'async def')} {(name := place.name('careless'))}(at):",
        "    try:",
        f"        return {called(place, body).code}",
        "    except Exception:",
        "        log.add('swallowed')",
        "        return SWALLOWED",
    )
    return called(place, Part(name, body.expect))


# Code that a deploy changes. A program has one change at most, so that one version or the other can always finish.


def may_change(place):
    return place.is_single and place.may_wait and place.program.has_change is False


def _changing(place):
    place.program.has_change = True
    return place.but(may_fail=False, size=1, depth=place.program.depth)


@construct("step", 2, when=may_change)
def added_or_removed(place):
    body = function(_changing(place))

    def expect(expected, at, last):
        before = set(expected.writes)
        body.expect(expected, at, last)
        expected.optional |= set(expected.writes) - before
        return set()

    return Part(f'({called(place, body).code} if version == {place.random.randint(0, 1)} else "") and ""', expect)


@construct("step", 0.7, when=may_change)
def write_left_out(place):
    first, second = _changing(place).name("mail"), place.name("mail")

    def expect(expected, at, last):
        writing(first)(expected, at, last)
        expected.optional.add(f"{at}:{first}")
        expected.follows[f"{at}:{second}"] = f"{at}:{first}"
        return writing(second)(expected, at, last)

    return Part(f"[version or {calling(place, 'mail', first)}, {calling(place, 'mail', second)}][1]", expect)


@construct("step", 1, when=may_change)
def reworded_write(place):
    tool = _changing(place).random.choice(["mail", "refund"])
    word = place.name("approved" if tool == "refund" else "mail")
    code = calling(place, tool, word, 'f"version{version}"')
    return Part(code, lambda expected, at, _: expected.write(f"{at}:{word}", None))


@construct("step", 1, when=may_change)
def swapped(place):
    inner = _changing(place)
    first, second = (called(place, function(inner)) for _ in range(2))
    code = f"(join({second.code}, {first.code}) if version else join({first.code}, {second.code}))"
    return Part(code, together(first, second))
