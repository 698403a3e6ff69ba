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
