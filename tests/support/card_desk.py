"""A card issuer's help desk, in the manner of BANKING77. A model wrote and labelled every request."""

import httpx2

from tests.support.scripted_llm import answer, calls
from tests.support.world import KEY, until

_REQUESTS = {
    "card_arrival": """
        When will my new card arrive?|My card still has not come in the post|Where is the card I ordered?
        How long does card delivery take?|I have been waiting two weeks for my card|Has my card been shipped yet?
        Can I track the delivery of my card?|Is there a tracking number for my new card?
        The card you mailed me never showed up|What day should I expect my card?|My replacement card is late
        Did you send my card already?|Still no card in my mailbox|Is my card on its way to me?
        I ordered a card last month and it has not arrived|What is the status of my card delivery?
        How many days until the card gets here?|Could my new card be stuck in the mail?
        Tell me when the card will be delivered|Why is my card taking so long to arrive?
        I never received the card you sent|Which courier is bringing my card?|Was my debit card dispatched?
        I need to know the arrival date of my card|My card was due on Monday and is not here
        Any update on the shipping of my card?|Will the new card reach me this week?
        I am still expecting my bank card|How soon do I get the physical card?|Check the post for my new card
        The delivery of my card seems delayed|Has the card left your warehouse?
        When does the postman bring my card?|I want to follow the shipment of my card""",
    "exchange_rate": """
        What is the exchange rate today?|How many euros do I get for a dollar?|Show me the rate for yen
        Which exchange rate do you use?|What rate applies when I convert currency?|Is the pound to euro rate good now?
        Tell me the current dollar rate|How do you set your exchange rates?|What is the conversion rate to francs?
        I want to see your foreign exchange rates|Do you use the interbank rate?|How much is a euro in pounds?
        Are exchange rates different at weekends?|What would I get converting pounds to pesos?
        Give me the latest currency rates|Where can I find the rate for rupees?|Has the euro rate gone up?
        What rate will I get on foreign currency?|How often do exchange rates change?
        I need the rate between dollars and yen|What is your rate for Swedish krona?
        Can you quote me sterling against the dollar?|How is my currency conversion calculated?
        What does one Canadian dollar cost in euros?|Check the exchange rate for my trip to Japan
        Is your exchange rate the market rate?|Look up the rate for Polish zloty|What are the FX rates right now?
        At what rate do you change euros into dollars?|I would like the live exchange rate
        How strong is the dollar against the euro today?|What is the going rate for Thai baht?
        Which rate was used to convert my money?|List the exchange rates that you offer""",
    "top_up_limits": """
        How much can I top up at once?|Is there a limit on top-ups?|What is the maximum I can add to my account?
        Can I top up more than my usual limit?|What is the daily top-up limit?|Tell me the smallest top-up allowed
        How many times a day may I top up?|Is there a cap on adding money?|What are my top-up limits?
        How much money may I load each month?|Do you restrict the size of a top-up?
        I want to know the ceiling on deposits|Have I reached my top-up limit?|What is the most I can load in a week?
        Is there a minimum amount for topping up?|Show me how much more I can top up
        Are top-ups unlimited?|Does my account have a maximum top-up?|How large can a single top-up be?
        When does my top-up allowance reset?|What limits apply to adding funds?|Can I top up as much as I like?
        Check my remaining top-up allowance|How high is the monthly top-up cap?
        I need the upper limit for topping up|Is there a yearly limit on money I add?
        What is the lowest sum I can top up?|Why is my top-up amount limited?|Explain the limits on topping up
        How much am I allowed to deposit today?|Would a very large top-up be over the limit?
        What top-up limit does a new account get?|Is the top-up limit per day or per month?
        Look up the maximum for my next top-up""",
}
_KITCHEN = """
    How long do I boil an egg?|What goes well with roast lamb?|My sourdough will not rise|Can I freeze cooked rice?
    Give me a recipe for lentil soup|What can replace buttermilk?|How hot should the oven be for pizza?
    Why did my custard split?|Which knife is best for onions?|How do I season a cast iron pan?
    Is it safe to eat green potatoes?|What herbs suit grilled fish?|How do I make crisp chips?
    My cake sank in the middle|Suggest a vegan dessert|How do I ripen an avocado?|What is a roux?
    Should pasta water be salted?|How do I poach pears?|Which apples are good for pie?|My gravy is lumpy
    Teach me to fold dumplings|How do I keep basil fresh?|What spices go into a korma?|Can I bake without eggs?
    How do I carve a turkey?|Why is my rice sticky?|What wine goes with risotto?|How do I temper chocolate?
    Plan a picnic menu for six|How thin should I roll pastry?|My jam did not set|How do I clean mussels?
    What is the trick to fluffy pancakes?|Do I need to soak chickpeas?|How do I caramelise onions?
    Which cheese melts best?|How do I rescue a salty stew?|What can I cook with leftover bread?
    How do I pickle beets?"""


def _split(text):
    return [request for line in text.strip().splitlines() for request in line.strip().split("|")]


TOOLS = list(_REQUESTS)
TRUTH = {
    request: tool
    for row in zip(*map(_split, _REQUESTS.values()), strict=True)
    for request, tool in zip(row, TOOLS, strict=True)
}
"""Each request's tool. The tools take turns, so any slice has them all."""
REQUESTS, KITCHEN = list(TRUTH), _split(_KITCHEN)


def examples(requests):
    return [{"text": request, "tool": TRUTH[request]} for request in requests]


def planner(seen):
    """An LLM that is always right."""
    if seen.results or seen.goal not in TRUTH:
        return answer("There you are.")
    return calls((TRUTH[seen.goal], {}))


def functions(called):
    def card_arrival() -> str:
        """Track the delivery of a new card."""
        called.append("card_arrival")
        return "It comes on Friday."

    def exchange_rate() -> str:
        """Give today's exchange rates."""
        called.append("exchange_rate")
        return "A euro is 1.10 dollars."

    def top_up_limits() -> str:
        """Tell how much may be added to the account."""
        called.append("top_up_limits")
        return "Up to 500 a day."

    rules = {tool: {"risk": "low", "effect": "read", "reply": "{{result}}"} for tool in TOOLS}
    return [card_arrival, exchange_rate, top_up_limits, rules]


class Desk:
    """The desk as a World's agent."""

    def __init__(self, world):
        self.world, self.called = world, []

    def start(self, tools=None, *, has_planner=True, **system1):
        self.world.llm.script = planner
        self.options = {"functions": tools or functions(self.called), "system1": system1}
        self.options |= {} if has_planner else {"planner": False}
        self.client = self.world.start(**self.options)
        return self.client

    def run(self, requests):
        started = [self.client.run(request, detach=True) for request in requests]
        return [self.client.wait(job.id) for job in started]

    def caught_up(self):
        """The learning status, once the worker has nothing left to do."""
        busy = f"""SELECT tenants_to_learn_for('{self.world.name}') UNION SELECT tenant FROM rollouts
            WHERE agent = '{self.world.name}' AND (assessing_until IS NOT NULL OR training_by IS NOT NULL)"""

        until(lambda: not self.world.sql(busy), pause=0.1)
        return self.client.learning()

    def post(self, path, **body):
        sent = httpx2.post(
            f"{self.world.stack.url}/api{path}",
            json=body,
            headers={"authorization": f"Bearer {KEY}"},
            timeout=60,
        )
        return sent.raise_for_status().json()

    def first_decision(self, job, client=None):
        records = (client or self.client).audit_show(job.id)
        return next(record.data for record in records if record.kind == "decision")

    def register(self, kind):
        return [record.data for record in self.client.audit_show() if record.kind == kind]
