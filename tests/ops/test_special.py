"""Special functions."""

import numpy as np
import tensorflow as tf
from support.harness import agrees
from support.known_failures import tflite_refuses

STATIC = ["static"]


def test_gamma_and_its_derivatives():
    def function(x):
        return (
            tf.math.lgamma(x),
            tf.math.digamma(x),
            tf.math.polygamma(x * 0 + 2, abs(x)),
            tf.math.zeta(abs(x) + 1, 0.7),
        )

    agrees(
        function,
        np.float64([0.3, 1, 2.5, 40, -0.5, -7.25, -2]),
        shapes=STATIC,
        known_failures=tflite_refuses("AddV2 Digamma Lgamma Mul Polygamma Zeta"),
    )


def test_incomplete_functions():
    def function(a, x):
        a, x = a[:, None] + 0 * x, x + 0 * a[:, None]
        return tf.math.igamma(a, x), tf.math.igammac(a, x), tf.math.betainc(a, a[::-1], tf.tanh(x))

    agrees(
        function,
        np.float64([0.1, 1, 3.5, 60]),
        np.float64([0, 0.01, 0.8, 4, 55, 70]),
        shapes=STATIC,
        known_failures=tflite_refuses("AddV2 Betainc Igamma Igammac Mul Tanh"),
    )


def test_inverse_error_functions():
    probabilities = np.float64([0, 1e-30, 1e-4, 0.2, 0.5, 0.5001, 0.9, 0.999999, 1, 2])
    agrees(
        lambda p: [tf.math.erfinv(-p), tf.math.ndtri(p)],
        probabilities,
        shapes=STATIC,
        known_failures=tflite_refuses("Erfinv Ndtri Neg"),
    )


def test_bessel_functions():
    def function(x):
        special = tf.math.special
        return [bessel(x) for bessel in (special.bessel_i0, special.bessel_i0e, special.bessel_i1, special.bessel_i1e)]

    agrees(
        function,
        np.float64([0, 0.1, -3, 19.9, 20.1, -80]),
        shapes=STATIC,
        known_failures=tflite_refuses("BesselI0 BesselI0e BesselI1 BesselI1e"),
    )


def test_zeta_vanishes_at_infinity():
    s, q = np.float64([2, 2.5, np.inf]), np.float64([np.inf, np.inf, 2])
    agrees(tf.math.zeta, s, q, shapes=STATIC, known_failures=tflite_refuses("Zeta"))


def test_the_edges_of_the_domains():
    def function(a, x):
        return tf.math.digamma(x), tf.math.igamma(a, x), tf.math.igammac(a, x)

    a, x = np.float64([0, -1, np.inf, 2]), np.float64([0, 0, 3, np.inf])
    agrees(function, a, x, shapes=STATIC, known_failures=tflite_refuses("Digamma Igamma Igammac"))
