# distilgpt2 learns to continue the openings of reviews positively, by PPO with a KL penalty.
updates: 24

model:
  name: distilbert/distilgpt2
  freeze_embeddings: auto

policy:
  max_new_tokens: 16

algorithm:
  name: ppo
  steps: 1                  # an episode is one reply
  epochs: 2
  minibatch: 32
  kl: 0.015
  cut_reply: end            # the task is 16 tokens, so nothing follows them

optimizer:
  lr: 5.0e-5

env:
  id: sayso/Prompts-v0
  count: 64
  kwargs:
    reward:                 # the probability of the label, for opening and continuation together
      classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: POSITIVE
    eval_share: 0.2         # of the openings, which training never sees
    # Model-written. A path to a .txt, .csv or .jsonl file works here too.
    prompts: [
      "This movie was", "The film starts with", "I watched this last night and", "The acting in this one",
      "As a sequel, it", "The director clearly", "Halfway through the film,", "The ending of the movie",
      "The plot is", "For a low-budget thriller,", "The documentary follows",
      "I went to the cinema expecting", "The first season", "This show has", "After three episodes, I",
      "The series finale", "The writers of this sitcom", "The cast", "This book is", "The author writes",
      "I finished the novel in", "The main character", "The first chapter", "As a history of the war, it",
      "The translation", "My book club thought", "The recipes in this cookbook", "The audiobook narrator",
      "This textbook", "The poems here", "The album opens with", "Their second record",
      "The singer's voice", "I saw them live and", "The concert last Friday", "This soundtrack",
      "The orchestra played", "The lyrics are", "The podcast hosts", "The restaurant was",
      "We ordered the fish and", "Our waiter", "The pizza here", "I had the soup, which", "The menu is",
      "For dessert we", "The coffee at this place", "Brunch on Sunday was", "The portions are",
      "We waited forty minutes and", "This bakery", "The wine list", "The sushi tasted",
      "The delivery arrived", "The bar downstairs", "The burger came with", "The noodles were",
      "The hotel room", "We stayed here for three nights and", "The staff at reception", "The bed was",
      "Breakfast at the hostel", "The view from our balcony", "The pool area", "Checking in took",
      "Our host", "The campsite has", "The cruise ship", "The apartment we rented", "The flight was",
      "This airline", "The seats on the train", "Our driver", "The rental car", "The tour guide",
      "The museum is", "We spent a day at the zoo and", "The beach was", "This hiking trail",
      "The theme park", "The ferry crossing", "The exhibition shows", "The old town", "This phone has",
      "The battery lasts", "I bought this laptop for", "The screen is", "After the latest update, the app",
      "These headphones", "The camera takes", "Setting up the router", "The keyboard feels",
      "This printer", "The speakers sound", "I have used this tablet for", "The smart watch",
      "The software", "The user interface", "The charger", "Compared with the old model,",
      "The monitor arrived", "This mouse", "The television", "The game is", "I played for ten hours and",
      "The controls are", "The graphics look", "The multiplayer mode", "This board game", "The puzzles",
      "The final boss", "My kids played it and", "The story mode", "This vacuum cleaner", "The blender is",
      "I assembled the desk and", "The mattress feels", "This frying pan", "The sofa",
      "The washing machine", "These towels", "The lamp gives", "Our new fridge", "The knife arrived",
      "This kettle", "The drill", "The paint went on", "The lawn mower", "The instructions were",
      "The curtains", "These shoes are", "The jacket fits", "The fabric feels", "I ordered a medium and",
      "After one wash, the shirt", "The backpack has", "This dress", "The boots held", "The sunglasses",
      "The suitcase", "The zipper", "This shampoo", "The cream left my skin", "The perfume smells",
      "I tried the toothpaste and", "The razor", "This tea tastes", "The chocolate is", "These crackers",
      "The hot sauce", "My dog tried this food and", "The cat litter", "The baby stroller", "This toy",
      "The car handles", "The engine sounds", "I have driven it for a year and", "This bike", "The tires",
      "The mechanic said", "The dealership", "The tent", "These running shorts", "The yoga mat",
      "The gym is", "The guitar", "Customer service was", "I called support and", "The package arrived",
      "The seller", "Returning the item", "The shop assistant", "This store has", "The website",
      "The bank", "My internet provider", "The insurance company", "The plumber came", "The movers",
      "The dentist", "My doctor", "The hairdresser", "The vet", "The cleaners", "The landlord",
      "The course covers", "Our teacher", "The lectures were", "This university", "The workshop",
      "The conference", "Working at this company", "The library has", "The play was", "The comedian",
      "The musical", "The stadium", "Honestly, I", "To be fair,", "I was not sure at first, but",
      "Overall, it is", "For the price,", "I did not expect", "My wife thinks it", "My husband said",
      "I have to say that", "After reading the other reviews,", "This is my second time",
      "I wanted to like", "At first glance,", "It took a while to", "In short,", "The only thing I",
      "If you are looking for", "I would say", "What surprised me was", "Six months later,",
      "We came here because", "I got this as a gift and", "Despite the hype,", "The quality is",
      "Everything about it", "My first impression was", "A friend recommended it, and",
      "I rarely write reviews, but", "It does what", "Next time I",
    ]
