from relight.budget.corrections import Correction, Corrections, Junction


def test_a_smaller_batch_does_not_lower_what_a_larger_one_took():
    corrections, loss = Corrections(), Junction("outside", "last", 0)
    corrections.learn(loss, 110, Correction(0, 1100, is_first=True))
    corrections.learn(loss, 100, Correction(0, 1000))
    assert corrections.look_up(loss, 110) == (Correction(0, 1100), True)
