"""Mesh TensorFlow operations with fast kernels for each device's slice."""

from gpt_mesh.ops.attention.delta import delta_rule
from gpt_mesh.ops.attention.linear import linear_attention
from gpt_mesh.ops.attention.softmax import softmax_attention
from gpt_mesh.ops.elementwise import activate, add, arrange, dropout, gate, normalize, rotate, scale
from gpt_mesh.ops.experts import experts
from gpt_mesh.ops.graph import Graph, positions_of
from gpt_mesh.ops.linear import Adapter, Projection, embed, matmul, project
from gpt_mesh.ops.loss import Head, logits, loss_and_gradients, score
from gpt_mesh.ops.ngrams import hash_ngrams
from gpt_mesh.ops.operation import GraphOptions
from gpt_mesh.ops.parameter import Parameter, Tuning
from gpt_mesh.ops.recompute import recompute
from gpt_mesh.ops.rename import rename
from gpt_mesh.ops.routing import route
from gpt_mesh.ops.scan import scan
