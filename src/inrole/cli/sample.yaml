# Phrases for the demo's dialogues. A language model wrote them; no real person said them.
# A topic has values, persona sentences, questions and answers. {} stands for the value.
openings:
  - ["hi there !", "hello ! how are you today ?"]
  - ["good evening .", "good evening ! nice to meet you ."]
  - ["hey ! how is it going ?", "pretty well . thanks for asking !"]
  - ["hello . do you have a minute to chat ?", "sure . i would love to ."]
reactions: ["", "", "oh nice . ", "i see . ", "that sounds fun ! ", "good to know . ", "really ? "]
topics:
  job:
    values: [nurse, baker, teacher, pilot, plumber, dentist, farmer, lawyer, painter, chef, mechanic, librarian,
             carpenter, journalist, firefighter, photographer, tailor, banker, gardener, waiter]
    persona: ["i work as a {} .", "i am a {} .", "i earn my living as a {} ."]
    questions: ["what do you do for a living ?", "what is your job ?", "do you work ?"]
    answers: ["i am a {} . it keeps me busy .", "i work as a {} , and i like it .", "i have been a {} for years ."]
  pet:
    values: [dog, cat, parrot, rabbit, hamster, turtle, horse, goldfish, lizard, goat, snake, pony, duck, ferret]
    persona: ["i have a {} .", "my {} is my best friend .", "i look after a {} ."]
    questions: ["do you have any pets ?", "any animals at home ?", "are you an animal person ?"]
    answers: ["yes , i have a {} .", "i have a {} that i adore .", "yes ! my {} is right here with me ."]
  food:
    values: [pizza, sushi, curry, pasta, soup, chocolate, cheese, steak, salad, rice, seafood, pie, bread, chili]
    persona: ["my favorite food is {} .", "i could eat {} every day .", "i love {} ."]
    questions: ["what do you like to eat ?", "what is your favorite food ?", "what are you having for dinner ?"]
    answers: ["{} , without a doubt .", "nothing beats {} for me .", "i always go for {} ."]
  hobby:
    values: [hiking, swimming, knitting, fishing, dancing, reading, cycling, skiing, camping, running, singing,
             sailing, drawing, climbing, surfing, bowling]
    persona: ["i spend my weekends {} .", "my hobby is {} .", "i enjoy {} ."]
    questions: ["what do you do for fun ?", "do you have any hobbies ?", "any plans for the weekend ?"]
    answers: ["i spend my free time {} .", "mostly {} . it helps me relax .", "{} , whenever i get the chance ."]
  home:
    values: [canada, texas, london, ireland, chicago, spain, japan, mexico, boston, italy, kenya, norway, india, ohio]
    persona: ["i live in {} .", "my home is in {} .", "i moved to {} last year ."]
    questions: ["where do you live ?", "where is home for you ?", "whereabouts are you ?"]
    answers: ["i live in {} .", "in {} . it is a lovely place .", "i am in {} these days ."]
  music:
    values: [jazz, rock, country, opera, blues, folk, reggae, metal, pop, disco, techno, gospel]
    persona: ["i listen to {} all day .", "my favorite music is {} .", "i collect {} records ."]
    questions: ["what music do you like ?", "what do you listen to ?", "are you into music ?"]
    answers: ["i listen to a lot of {} .", "i am a big fan of {} .", "{} is my kind of music ."]
