"""The texts that the serving benchmarks send. Drafts are only as good as the text is real."""

import itertools
import random

Chat = list[dict[str, str]]

QUESTIONS = [
    "Explain why the seasons change, for a reader of twelve.",
    "Write a Python function that returns the second largest number in a list, and say how it works.",
    "I have a job interview tomorrow and I am nervous. What should I do this evening?",
    "Tell me a short story about a lighthouse keeper who finds a bottle.",
    "What are the main differences between a virus and a bacterium?",
    "Give me a simple recipe for lentil soup.",
]

EDITS = [
    "Correct the spelling in this text, and give back the whole text:\n\n"
    "The libary on Mill Street will be closed from Monday to Thursday while the roof is repared. Books that are due "
    "during those days can be returned in the box beside the main door, and no fines will be charged. The reading "
    "group will meet in the town hall insted, at the usual time. We are sorry for the trouble, and we look forward to "
    "seeing you again on Friday morning.",
    "Rename the variable `t` to `total` in this code, and give back all of it:\n\n"
    "def average_price(orders):\n    t = 0\n    count = 0\n    for order in orders:\n"
    '        if order["status"] == "cancelled":\n            continue\n'
    '        t += order["price"] * order["quantity"]\n        count += order["quantity"]\n'
    "    if count == 0:\n        return None\n    return t / count",
    "Change Tuesday to Wednesday in this message, and give back the whole message:\n\n"
    "Dear all, the delivery of the new desks has been moved to Tuesday. Please clear your shelves by the evening "
    "before, and label any boxes with your name and room number. The lifts will be reserved for the movers on Tuesday "
    "morning, so use the stairs if you can. If you would rather work from home that day, let your manager know.",
]

# Not timed. Its answer has both copied and new text, so a server records the sizes of step that it will need.
WARM_UP = (
    "Copy the first sentence of this notice, and then say in your own words what it means for visitors:\n\n"
    "The north path of the park is closed until the bridge has been rebuilt. The spring floods washed away two of its "
    "supports, and engineers have found cracks in a third. Walkers can reach the lake by the south path, which is a "
    "little longer but has no steps. Dogs must be kept on a lead there, because sheep graze on both sides. The cafe "
    "and the boat hire stay open as usual, and parking is free for as long as the work lasts. We expect to finish "
    "before the autumn, if the weather allows, and will post any news on the board at the main gate."
)

SYSTEM_PROMPT = """\
You are the assistant of a shop that sells and repairs bicycles. You answer customers' questions about products, \
repairs, orders and riding. Be friendly and accurate, use plain words, and say so when you do not know.

The shop is open from nine to six on weekdays and from ten to four on Saturdays. It is closed on Sundays and \
public holidays. The workshop takes bookings up to three weeks ahead. Punctures are mended on the same day without \
a booking. A basic service costs 45 euros and covers the brakes, gears and tyres. A full service costs 110 euros, \
and adds the bearings, the wheels and a new chain if one is needed. Parts are charged separately.

We sell city, touring, road, mountain, cargo and children's bicycles, with and without motors. Every new bicycle \
comes with a free check after six weeks, and a warranty of five years on the frame and two years on the other \
parts. Batteries have a warranty of two years. Unused goods can be returned within thirty days with the receipt. \
Helmets and clothing can be returned only in their packaging. Orders above 60 euros are delivered free within the \
city, in two to four working days.

Never promise a date for a repair, and never guess whether an item is in stock: ask the customer to call the shop. \
If a customer describes a cracked frame, failing brakes or a swollen battery, tell them to stop riding at once."""

_PARTS = ["chain", "brake pads", "tyres", "saddle", "battery", "gear cable", "front wheel", "lights"]
_ABOUT_A_PART = [
    "How do I look after my {}?",
    "I ride twelve kilometres to work in all weathers. How can I tell when to replace the {}, and what will it cost?",
    "Explain step by step how to check the {} before a long tour.",
    "Something seems wrong with the {} on the bicycle that I bought last spring. What are the likely causes?",
]


def as_chat(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def customer_chats(count: int) -> list[Chat]:
    questions = [question.format(part) for part in _PARTS for question in _ABOUT_A_PART]
    random.Random(0).shuffle(questions)
    if count > len(questions):
        raise ValueError(f"there are only {len(questions)} different questions")
    system = {"role": "system", "content": SYSTEM_PROMPT}
    return [[system, {"role": "user", "content": question}] for question in questions[:count]]


_PLACES = """
France Japan Brazil Egypt Canada India Kenya Norway Peru Italy Mexico China Spain Greece Turkey Chile Poland
Vietnam Morocco Ireland Sweden Nigeria Portugal Thailand Austria Cuba Iceland Nepal Ghana Finland Argentina
Australia Germany Indonesia Hungary Colombia Denmark Ethiopia Switzerland Belgium
"""
_SHORT = [
    "What is the capital of {}?",
    "On which continent is {}?",
    "What is the currency of {}?",
    "Name one river in {}.",
    "What is the largest city in {}?",
    "Which language do most people speak in {}?",
    "Does {} have a coast? Answer yes or no.",
    "Name one dish from {}.",
    "What colours are on the flag of {}?",
    "Which is larger, {} or Luxembourg?",
    "Translate into French: I would like to visit {}.",
    "Correct the grammar: She have lived in {} for three year.",
    "Is this review positive or negative? Our week in {} was ruined by rain, and the hotel had lost our booking.",
    "Write a title for a book about {}.",
    "Name the highest mountain in {}.",
    "Rewrite more politely: Send me the report on {} now.",
    "Which country does this sentence mention? After school he moved to {}, where he worked as a cook.",
    "Write a slogan for holidays in {}.",
    "Name one animal that lives in {}.",
    "Which sport is most popular in {}?",
]
_LONG = [
    "Plan a trip of three days in {}.",
    "Summarise the history of {}.",
    "Write a poem about {}.",
    "Describe the climate of {}, and what to pack for each season.",
    "I am moving to {} with two children and a dog. What should I arrange first?",
]


def unequal_prompts(count: int) -> list[str]:
    """Up to 1,000 different ones. Four in five ask for a few words, and the fifth for a page."""
    prompts = [question.format(place) for place, question in itertools.product(_PLACES.split(), _SHORT + _LONG)]
    return random.Random(0).sample(prompts, count)
