"""Requests as people make them, by the kind of reply. Drafts are accepted at very different rates
in each: an edit mostly repeats its prompt, and prose could go on in many ways."""

# The most tokens of a prompt. Each has fewer bytes than this, with room for a chat template.
MAX_TOKENS = 448

PROMPTS = {
    "prose": (
        "Explain to a ten-year-old why the seasons change, and why they are reversed in Australia.",
        "Write a short story about a night-shift baker who finds a letter inside a sack of flour.",
        "I have three days in Lisbon and no car. Suggest a plan, and give your reasons for it.",
        "Compare renting and buying a home for a couple who may move again within five years.",
    ),
    "code": (
        "Write a Python class for a least-recently-used cache, with get, put and unit tests.",
        "Write a C function that reads a text file line by line and prints its ten longest lines.",
        "Write SQL that creates tables of customers and orders, and ranks customers by sales.",
        "Write a JavaScript function that fetches a URL, and retries with exponential backoff.",
    ),
    "editing": (
        "Correct the spelling and repeat the whole text:\n\nThe comittee met on Wensday to discus "
        "the new libary. Most members beleive that it should open in Febuary, but the treasurer "
        "warned that the shelfs have not been payed for, and that the roof still leeks.",
        "Add type hints and repeat the whole function:\n\ndef totals(orders, rate):\n"
        "    result = {}\n    for name, price, count in orders:\n"
        "        result[name] = result.get(name, 0) + price * count * (1 + rate)\n"
        "    return sorted(result.items(), key=lambda item: -item[1])",
        "Turn this table into a JSON list of objects:\n\nname,city,age,job\nMara Olsen,Bergen,34,"
        "pilot\nTomas Ruiz,Quito,51,teacher\nIfeoma Eze,Enugu,28,nurse\nKenji Mori,Sendai,45,chef",
        "Rewrite this in the past tense:\n\nEvery morning she walks to the harbour, buys a coffee "
        "and watches the boats come in. The fishermen know her by name, and they often keep a "
        "mackerel for her cat, who waits at the window until she returns.",
    ),
}
