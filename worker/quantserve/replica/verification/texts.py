"""The texts that verification reads. Changing them changes every model's reported bits per byte."""

ENGLISH = (
    "The village stands on a hill above the river, about ten miles from the sea. Most of the people who live "
    "there work on farms or in the nearest town, where there is a market every Saturday morning. In the summer "
    "the days are long and warm, and the children spend most of their time outside. In the winter it often "
    "rains, and the road to the bridge is sometimes closed for several days. There is a small school, a church, "
    "and a shop that sells bread, milk and newspapers. Visitors say that it is a quiet place, but those who were "
    "born there would not want to live anywhere else."
)

# In no order that a model could guess, so that only looking back predicts the second copy.
RANDOM_WORDS = (
    " lamp seven river coat engine yellow bread window tiger paper silver doctor"
    " garden north pencil ocean button horse music ladder winter castle sugar bottle"
    " forest hammer orange station mirror cloud ticket rabbit stone letter island knife"
    " market candle wheel pocket flower bridge cheese soldier blanket moon basket train"
)
# Without a heading to show where the list starts again, small healthy models copy as little as 15%.
LIST_HEADING = "List:"

CHAT = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]

# A question shares no telling word with its answer, since even random weights match equal tokens.
ANSWERED_QUESTIONS = (
    ("Which animal makes a good pet?", "Dogs and cats are loyal companions at home."),
    ("How do I cook pasta?", "Boil the spaghetti in salted water for ten minutes."),
    ("What helps against a headache?", "Aspirin and ibuprofen relieve pain."),
    ("Will it rain tomorrow?", "The weather forecast promises showers and storms."),
    ("Who won the football match?", "Brazil scored two goals and beat Germany."),
    ("Where should I invest my money?", "Stocks and bonds earn more than a savings account."),
    ("Why does my car not start?", "An engine fails when the battery is dead."),
    ("Who composed famous symphonies?", "Beethoven and Mozart wrote music for the orchestra."),
)
