"""The stacks on which a differentiated TensorFlow 1 loop saves the handles of the arrays that it makes."""

from tfkiln.ir import Block, Op, Value

_PUSH, _POP = "tf.StackPushV2", "tf.StackPopV2"


def partner(op: Op) -> Op | None:
    """The pop for a push, or the push for a pop, on a stack that has just one of each."""
    stack = op.operands[0]
    users = [user for user in stack.users if user.name != "tf.StackCloseV2"]
    if not stack.producer("tf.StackV2") or sorted(user.name for user in users) != [_POP, _PUSH]:
        return None
    return next(user for user in users if user is not op)


def merge_saved_copies(handle: Value) -> list[Op] | None:
    """Pop `handle` only once in each block that pops it.

    Gives those pops, or None unless every such handle is saved.
    """
    pushes = [user for user in handle.users if user.name == _PUSH]
    pops = {pop: push for push in pushes if (pop := partner(push))}
    if len(pops) < len(pushes) or any(push.block is not handle.block or push.result.users for push in pushes):
        return None
    first: dict[Block, Op] = {}
    for block in dict.fromkeys(pop.block for pop in pops):
        first[block], *later = (op for op in block if op in pops)
        for pop in later:
            pop.replace(first[block].results)
            pops[pop].erase()
    return list(first.values())
