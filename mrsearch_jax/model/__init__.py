"""The decoder, its families of models, its attention and its sharding.

Axis letters, used as suffixes throughout the package:

    B  shards or rows    T  tokens            D  model width     H  query heads     Q  questions
    S  slots or tiles    V  vocabulary        F  MLP width       K  key heads       G  rollouts of a question
    P  pages             L  layers            E  head width      C  calls           N  episodes
"""
