"""Token formats, mixtures, and the batch at any position. Importing it does not import TensorFlow."""

from gpt_mesh.data.batches import Batch, input_fn_batches
from gpt_mesh.data.corpus import Corpus
from gpt_mesh.data.inspection import describe_data, iter_ids
from gpt_mesh.data.opening import example_lengths, has_preferences, open_corpus
