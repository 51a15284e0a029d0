"""Runs hmoe-replay as a user would. CTest sets HMOE_BIN and HMOE_MPIEXEC."""

import itertools
import json
import math
import os
import random
import subprocess
import tempfile
import unittest
from pathlib import Path

from array_files import bfloat16_bits, load, save, save_bfloat16

REPLAY = str(Path(os.environ["HMOE_BIN"], "hmoe-replay"))
MPIEXEC = os.environ.get("HMOE_MPIEXEC")
PATHS = "planned", "direct", "tokens", "shared"
SOFTMAX = {"score": "softmax", "renormalize": True}
ROUTER = {"experts": 4, "top_k": 1, "gate": SOFTMAX}
# Token t prefers expert 3 - t. Every value is exact in bfloat16.
LOGITS = (3, 4), [-1.5, -2, 0, 2.5, -3, -1, -0.5, -2, 1, 384, -7, 0.25]


def noise(*shape):
    draws = random.Random(repr(shape))
    return shape, [draws.gauss(0, 1) for _ in range(math.prod(shape))]


def layer_arrays(tokens, experts, hidden=3, inner=2):
    def scaled(array, factor):
        return array[0], [factor * value for value in reversed(array[1])]

    x, up = noise(tokens, hidden), noise(experts, inner, hidden)
    return {
        "x": x,
        "dy": scaled(x, 0.5),
        "router": noise(experts, hidden),
        "w_up": up,
        "w_gate": scaled(up, -0.7),
        "w_down": noise(experts, hidden, inner),
    }


def reference_layer(values, experts, k, capacity, hidden=3, inner=2):
    """y from the definition: softmax, top k, dropping in token order, renormalising, SwiGLU."""

    def product(name, first_row, rows, vector):
        width = len(vector)
        starts = [(first_row + row) * width for row in range(rows)]
        return [sum(values[name][start + j] * vector[j] for j in range(width)) for start in starts]

    y, taken = [], [0] * experts
    for start in range(0, len(values["x"]), hidden):
        x = values["x"][start : start + hidden]
        logits = product("router", 0, experts, x)
        chosen = sorted(range(experts), key=lambda e: -logits[e])[:k]
        kept = [e for e in chosen if taken[e] < capacity]
        row = [0.0] * hidden
        for e in kept:
            taken[e] += 1
            weight = math.exp(logits[e]) / sum(math.exp(logits[other]) for other in kept)
            pairs = zip(
                product("w_gate", e * inner, inner, x), product("w_up", e * inner, inner, x), strict=True
            )
            out = product("w_down", e * hidden, hidden, [g / (1 + math.exp(-g)) * u for g, u in pairs])
            row = [a + weight * b for a, b in zip(row, out, strict=True)]
        y += row
    return y


class Replay(unittest.TestCase):
    def make_case(self, settings, **arrays):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        case = Path(scratch.name)
        (case / "case.json").write_text(json.dumps(settings))
        for name, array in arrays.items():
            save(case / f"{name}.npy", *array)
        return case

    def launch(self, case, *flags, layout="1", mpi_ranks=0):
        start = [REPLAY, "--transport", "threads", "--layout", layout]
        if mpi_ranks:
            start = [MPIEXEC, "-n", str(mpi_ranks), REPLAY]
        command = [*start, case, "--out", case / "out", "--json", case / "report", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def outputs(self, case, *flags, **how):
        done = self.launch(case, *flags, **how)
        self.assertEqual(done.returncode, 0, done.stderr)
        return {path.stem: path.read_bytes() for path in (case / "out").iterdir()}

    def assert_refused(self, case, phrases, *flags, **how):
        done = self.launch(case, *flags, **how)
        self.assertEqual(done.returncode, 2, done.stderr)
        self.assertEqual(done.stderr.count("hmoe: "), 1, done.stderr)
        for phrase in phrases:
            self.assertIn(phrase, done.stderr)
        self.assertFalse((case / "out").exists())

    def test_a_layer_under_capacity_matches_its_definition_and_finite_differences(self):
        for path in PATHS:
            with self.subTest(path):
                self.check_layer_under_capacity("--path", path)

    def check_layer_under_capacity(self, *flags):
        arrays = layer_arrays(tokens=9, experts=4)
        capacity = {"factor": 0.8, "renormalize_after_drop": True}
        settings = {"experts": 4, "top_k": 2, "gate": {"score": "softmax"}, "capacity": capacity}
        got = self.outputs(self.make_case(settings, **arrays), *flags, layout="2,1")
        self.assertIn(-1, load(got["ids"]))
        values = {name: list(array[1]) for name, array in arrays.items()}

        def layer():
            return reference_layer(values, experts=4, k=2, capacity=4)

        for actual, expected in zip(load(got["y"]), layer(), strict=True):
            self.assertAlmostEqual(actual, expected, delta=1e-4)
        step = 1e-6
        for name in ("x", "router", "w_gate", "w_up", "w_down"):
            for i, actual in enumerate(load(got["d" + name])):
                sums = []
                for shift in (step, -step):
                    values[name][i] = arrays[name][1][i] + shift
                    sums.append(sum(a * b for a, b in zip(layer(), values["dy"], strict=True)))
                values[name][i] = arrays[name][1][i]
                self.assertAlmostEqual(
                    actual, (sums[0] - sums[1]) / (2 * step), delta=1e-4, msg=f"{name}[{i}]"
                )

    def test_every_gate_gives_the_same_bits_on_any_ranks(self):
        arrays = layer_arrays(tokens=13, experts=8)
        arrays["mask"] = (13,), [token % 5 != 3 for token in range(13)]
        for k, gate, more in [
            (3, SOFTMAX, {"bias": noise(8)}),
            (2, {"kind": "k_top_1"}, {}),
            (2, {"kind": "hash", "seed": 5}, {"token_ids": ((13,), range(13))}),
            (2, {"kind": "sam", "groups": 2}, {}),
            (1, {"kind": "balanced"}, {}),
            (4, {"kind": "dense_to_sparse", "temperature": 0.5, "threshold": 0.05}, {}),
            (2, {"kind": "noisy_top_k"}, {"noise_logits": noise(13, 8)}),
            (2, {"kind": "gshard"}, {}),
            (1, {"kind": "switch_top_1", "jitter": 0.5}, {}),
            (2, {"kind": "zero"}, {}),
            (2, {"kind": "sparsemixer", "jitter": 0.4}, {}),
            (2, {**SOFTMAX, "ids": "given"}, {"given_ids": ((13, 2), [i % 9 - 1 for i in range(26)])}),
            (2, {**SOFTMAX, "identity_experts": 3}, {"router": noise(11, 3)}),
            (8, {"kind": "expert_choice", "factor": 2}, {}),
        ]:
            with self.subTest(gate):
                settings = {"experts": 8, "top_k": k, "gate": gate, "training": True, "seed": 3}
                case = self.make_case(settings, **(arrays | more))
                alone = self.outputs(case, "--combine", "by-choice")
                self.assertTrue(any(load(alone["y"])))
                self.assertEqual(self.outputs(case, "--combine", "by-choice", layout="3,2"), alone)
                self.assertEqual(json.loads((case / "report").read_text())["gate"], gate.get("kind", "top_k"))

    def test_a_top_k_gate_takes_its_further_keys_and_arrays(self):
        # The sigmoids are 3/4, 1/2 and 1/4, and their sum is 3/2.
        logits = (2, 3), [math.log(3), 0, -math.log(3)] * 2
        table = {"table": ((3, 1), [2, 0, 1]), "token_ids": ((2,), [2, 0])}
        for experts, keys, arrays, ids, weights, counted in [
            (3, {}, {"bias": ((3,), [0, 0, 1])}, [2, 2], [0.25, 0.25], 1 / 4),
            (3, {"bias_on": "logits"}, {"bias": ((3,), [0, 0, 1])}, [0, 0], [0.75, 0.75], 3 / 4),
            (3, {"expert_scales": True}, {"expert_scales": ((3,), [2, 1, 1])}, [0, 0], [1.5, 1.5], 3 / 4),
            (3, {"ids": "given"}, {"given_ids": ((2, 1), [1, -1])}, [1, -1], [0.5, 0], 1 / 4),
            (2, {"ids": "table", "skip_experts": 1}, table, [1, -1], [0.5, 0], 3 / 8),
        ]:
            with self.subTest(keys):
                settings = {"experts": experts, "top_k": 1, "gate": {"score": "sigmoid", **keys}}
                settings |= {"balance_loss": "all_choices", "balance_counts": "routed"}
                got = self.outputs(self.make_case(settings, logits=logits, **arrays), layout="3")
                self.assertEqual(list(load(got["ids"])), ids)
                self.assertEqual([round(weight, 5) for weight in load(got["weights"])], weights)
                self.assertAlmostEqual(load(got["balance_loss"])[0], 3 * counted / 1.5, places=5)
        settings = {"experts": 3, "top_k": 1, "gate": {"score": "sigmoid", "ids": "given"}}
        self.assert_refused(self.make_case(settings, logits=logits), ["given_ids.npy"])
        case = self.make_case(settings, logits=logits, given_ids=((2, 1), [0, 3]))
        self.assert_refused(case, ["given_ids.npy holds 3"])

    def test_identity_experts_return_their_token_and_send_nothing(self):
        arrays = layer_arrays(tokens=2, experts=2, hidden=1)
        arrays |= {"x": ((2, 1), [1, 2]), "dy": ((2, 1), [3, 5]), "router": ((3, 1), [-1, -1, 0.5])}
        settings = {"experts": 2, "top_k": 1, "gate": {"score": "sigmoid", "identity_experts": 1}}
        got = self.outputs(self.make_case(settings, **arrays), layout="1,1")
        # y = x sigmoid(x / 2), and the sigmoid's slope is w (1 - w).
        tokens = [(x, dy, 1 / (1 + math.exp(-x / 2))) for x, dy in [(1, 3), (2, 5)]]
        for name, expected in {
            "counts": [0, 0],
            "identity_weights": [w for _, _, w in tokens],
            "y": [x * w for x, _, w in tokens],
            "dx": [dy * (w + x * w * (1 - w) / 2) for x, dy, w in tokens],
            "drouter": [0, 0, sum(dy * x * x * w * (1 - w) for x, dy, w in tokens)],
        }.items():
            for actual, wanted in zip(load(got[name]), expected, strict=True):
                self.assertAlmostEqual(actual, wanted, places=5, msg=name)

    def test_gates_that_follow_the_layout_see_it(self):
        logits = (8, 4), [4, 3, 2, 1] * 8
        swipe = self.make_case({"experts": 4, "top_k": 1, "gate": {"kind": "swipe"}}, logits=logits)
        self.assertEqual(load(self.outputs(swipe, layout="2")["counts"]), [4, 0, 4, 0])
        gate = {"kind": "topology_aware", "share": 0}
        local = self.make_case({"experts": 4, "top_k": 2, "gate": gate}, logits=logits)
        self.assertEqual(load(self.outputs(local, layout="1,1")["ids"]), [0, 1] * 4 + [2, 3] * 4)

    def test_a_dropped_choice_still_shapes_the_gradient_of_gates_that_reroute(self):
        # On one rank, both are a softmax over the top 2.
        def router_gradient(gate):
            settings = {"experts": 4, "top_k": 2, "gate": gate, "capacity": {"factor": 0.5}}
            return load(self.outputs(self.make_case(settings, **layer_arrays(9, 4)))["drouter"])

        expected = router_gradient({"score": "softmax_of_top_k"})
        for kind in ("swipe", "topology_aware"):
            self.assertEqual(router_gradient({"kind": kind}), expected, kind)

    def test_what_if_counts_one_row_per_remote_node(self):
        # The first half of the tokens choose expert 3 and then 2, and the second half 0 and then 2.
        logits = (2, 4, 4), [0, 0, 1, 2] * 4 + [2, 0, 1, 0] * 4
        case = self.make_case({"experts": 4, "top_k": 2, "gate": SOFTMAX}, logits=logits)
        self.outputs(case, "--what-if", "2x2", "--hidden", "16", "--algorithm", "flat")
        report = json.loads((case / "report").read_text())
        self.assertEqual(report["expert_load"], [4, 0, 8, 4])
        cluster = report["what_if"][0]
        self.assertEqual(cluster["rank_rows"], [4, 0, 8, 4])
        rows = {result["algorithm"]: result["network_bytes"] / 32 for result in cluster["results"]}
        self.assertEqual(rows, {"flat": 12, "leader": 8, "rail": 8})
        self.assertEqual(cluster["rank_to_rank"][0], [0, 0, 64, 64])

    def test_every_path_gives_the_outputs_of_one_rank(self):
        # The second case leaves ranks with no token, and with no expert.
        for tokens, experts in (13, 8), (2, 3):
            mask = (tokens,), [token != 3 for token in range(tokens)]
            settings = {"experts": experts, "top_k": 3, "gate": SOFTMAX}
            case = self.make_case(settings, mask=mask, **layer_arrays(tokens, experts))
            alone = self.outputs(case, "--combine", "by-choice")
            for path, layout in itertools.product(PATHS, ("1", "3,2")):
                with self.subTest(tokens=tokens, path=path, layout=layout):
                    got = self.outputs(case, "--path", path, layout=layout)
                    self.assertEqual(json.loads((case / "report").read_text())["settings"]["path"], path)
                    self.assertEqual(got.keys(), alone.keys())
                    for name, array in got.items():
                        for actual, expected in zip(load(array), load(alone[name]), strict=True):
                            self.assertAlmostEqual(actual, expected, delta=1e-4, msg=name)
                    if path != "tokens":
                        got = self.outputs(case, "--path", path, "--combine", "by-choice", layout=layout)
                        self.assertEqual(got, alone)

    def test_traffic_is_that_of_the_path(self):
        # Each of 4 tokens chooses both experts of the second node.
        case = self.make_case({**ROUTER, "top_k": 2}, logits=((4, 4), [0, 0, 1, 2] * 4))
        row_bytes = 2 * 4096
        for path, rows_sent in zip(PATHS, (2, 2, 2, 0), strict=True):
            with self.subTest(path):
                self.outputs(case, "--path", path, layout="1,1")
                report = json.loads((case / "report").read_text())
                self.assertEqual(report["rank_rows"], [0, 8])
                for sent in report["results"]:
                    self.assertEqual(sent["network_bytes"] // row_bytes, rows_sent)
                    self.assertEqual(sent["plan_network_bytes"] > 0, path == "planned")

    def test_a_path_that_cannot_run_is_refused(self):
        case = self.make_case(ROUTER, **layer_arrays(3, 4))
        flags = "--path", "tokens", "--combine", "by-choice"
        self.assert_refused(case, ["--path tokens", "by-choice"], *flags, layout="3")
        self.assert_refused(case, ["--path", *PATHS], "--path", "fast")

    def test_a_hash_table_needs_no_logits(self):
        settings = {"experts": 3, "top_k": 1, "gate": {"kind": "hash"}}
        case = self.make_case(settings, token_ids=((1, 3), [1, 0, 1]), table=((2, 1), [2, 0]))
        self.assertEqual(load(self.outputs(case, layout="2")["ids"]), [0, 2, 0])

    def test_a_placement_lists_each_slot(self):
        case = self.make_case(
            {"experts": 3, "placement": {"replicas": 4, "ranks": 2}}, loads=((3,), [1, 8, 1])
        )
        got = self.outputs(case)
        self.assertEqual(sorted(load(got["slots"])), [0, 1, 1, 2])
        self.assertEqual(load(got["max_load"]), [5])

    def test_an_unused_array_gets_a_note(self):
        case = self.make_case({"experts": 4, "top_k": 2, "gate": SOFTMAX}, logits=noise(2, 4), bais=noise(4))
        self.assertIn("bais.npy", self.launch(case).stderr)

    def test_masks_that_mark_real_tokens(self):
        for mask, ids in [
            (([1, 0, 1], "<f4"), [3, -1, 1]),
            (([True, True, False], "|b1"), [3, 2, -1]),
            (([1, 2, 0], "<i4"), [3, 2, -1]),
            (([0, 0, 0], "<i4"), [-1, -1, -1]),
        ]:
            case = self.make_case(ROUTER, logits=LOGITS, mask=((3,), *mask))
            self.assertEqual(load(self.outputs(case)["ids"]), ids, mask)

    def test_additive_masks_are_refused(self):
        for mask in [
            ([0, 0, -10000], "<f4"),
            ([0, 0, -10000], "<i4"),
            ([0, 0, -3.4e38], "<f4"),
            ([0, 0, -math.inf], "<f4"),
            ([0, 0, 1e9], "<f4"),
            ([0, 0, 0], "<f4"),
            (bfloat16_bits([0, 0, -10000]), "<u2"),
        ]:
            with self.subTest(mask):
                case = self.make_case(ROUTER, logits=LOGITS, mask=((1, 1, 1, 3), *mask))
                self.assert_refused(case, ["mask.npy", "additive"])

    def test_bfloat16_is_read_from_safetensors_and_refused_as_integers(self):
        case = self.make_case(ROUTER)
        save_bfloat16(case / "logits.safetensors", *LOGITS)
        save_bfloat16(case / "mask.safetensors", (3,), [1, 1, 0])
        self.assertEqual(load(self.outputs(case)["ids"]), [3, 2, -1])
        save(case / "logits.npy", *LOGITS)
        self.assertEqual(self.launch(case).stderr, "")

        case = self.make_case(ROUTER, logits=noise(3, 4))
        save_bfloat16(case / "logits.safetensors", *LOGITS)
        self.assert_refused(case, ["logits.npy", "logits.safetensors", "different arrays"])

        for arrays in {"logits": LOGITS, "bias": noise(4)}, layer_arrays(3, 4):
            for name, (shape, values) in arrays.items():
                case = self.make_case(ROUTER, **{**arrays, name: (shape, bfloat16_bits(values), "<u2")})
                self.assert_refused(case, [f"{name}.npy", "bits of bfloat16"])

    def test_an_input_in_another_form_is_not_ignored(self):
        for name in (
            *("mask.npz", "mask.pt", "mask.csv", "mask.npy.gz", "mask.npy.npy", "Mask.npy", "mask.NPY"),
            *("mask (1).npy", "attention_mask.safetensors", "bias.npz", "expert_biases.npy", "x.npz"),
        ):
            case = self.make_case(ROUTER, logits=LOGITS)
            (case / name).touch()
            self.assert_refused(case, [name, "would be ignored"])
        case = self.make_case(ROUTER, logits=LOGITS, bias=((4,), [0] * 4))
        for name in "mask.py", "._mask.npy", "unmasked.npy", "bias.npz":
            (case / name).touch()
        self.assertEqual(load(self.outputs(case)["ids"]), [3, 2, 1])

    def test_a_mask_under_an_unrelated_name_is_not_ignored(self):
        for name, mask in [
            ("valid", ([True, True, False], "|b1")),
            ("keep", ([1, 0, 1], "<i4")),
            ("attn", ([0, 0, -math.inf], "<f4")),
        ]:
            case = self.make_case(ROUTER, logits=LOGITS, **{name: ((1, 3), *mask)})
            self.assert_refused(case, [f"{name}.npy", "looks like a mask"])
        others = {"valid": [1, 1, 1], "labels": [0, 1, 0], "positions": [0, 1, 2], "frozen": [0, 1, 0, 1]}
        case = self.make_case(ROUTER, logits=LOGITS, **{name: ((len(v),), v) for name, v in others.items()})
        self.assertEqual(load(self.outputs(case)["ids"]), [3, 2, 1])
        case = self.make_case(ROUTER, logits=LOGITS, mask=((3,), [1, 1, 0]), padding=((3,), [0, 0, 1]))
        self.assertEqual(load(self.outputs(case)["ids"]), [3, 2, -1])

    def test_bits_that_were_cast_to_float32_are_refused(self):
        case = self.make_case(ROUTER, logits=(LOGITS[0], bfloat16_bits(LOGITS[1]), "<f4"))
        self.assert_refused(case, ["logits.npy", "bits of bfloat16"])

    def test_no_input_is_overwritten(self):
        case = self.make_case(ROUTER, ids=noise(3))
        elsewhere = self.make_case({}, weights=LOGITS)
        (case / "logits.npy").symlink_to(elsewhere / "weights.npy")
        (elsewhere / "link").symlink_to(case / "case.json")

        def contents():
            return {path: path.read_bytes() for folder in (case, elsewhere) for path in folder.iterdir()}

        before = contents()
        for flag, path in [
            ("--json", case / "case.json"),
            ("--json", case / "logits.npy"),
            ("--json", case / "mask.npy"),
            ("--json", elsewhere / "link"),
            ("--out", case),
            ("--out", case / "new" / ".."),
            ("--out", elsewhere),
        ]:
            with self.subTest(path):
                command = [REPLAY, "--transport", "threads", case, flag, path]
                done = subprocess.run(command, capture_output=True, text=True, timeout=120)
                self.assertEqual((done.returncode, contents()), (2, before), done.stderr)
                self.assertIn(flag, done.stderr)

    def test_a_folder_holds_the_outputs_of_one_case(self):
        layer = {**ROUTER, "gate": {"kind": "sam", "groups": 2}, "balance_loss": "first_choice"}
        cases = [
            self.make_case(layer, **layer_arrays(3, 4)),
            self.make_case({**ROUTER, "gate": {"kind": "balanced"}}, logits=LOGITS),
            self.make_case({**ROUTER, "gate": {"kind": "noisy_top_k"}}, logits=LOGITS),
            self.make_case({"experts": 2, "placement": {"replicas": 2, "ranks": 2}}, loads=((2,), [1, 8])),
            self.make_case(ROUTER, logits=LOGITS),
        ]
        common = self.make_case({}) / "out"
        common.mkdir()
        (common / "notes.npy").write_bytes(b"mine")
        for case in cases:
            alone = self.outputs(case)
            (case / "out").rename(case / "alone")
            (case / "out").symlink_to(common)
            self.assertEqual(self.outputs(case), {**alone, "notes": b"mine"})

    def test_a_file_that_no_replay_wrote_is_not_removed(self):
        case = self.make_case(ROUTER, logits=LOGITS)
        (case / "out").mkdir()
        (case / "out" / "y.npy").write_bytes(b"mine")
        done = self.launch(case)
        self.assertEqual((done.returncode, os.listdir(case / "out")), (2, ["y.npy"]), done.stderr)
        self.assertIn("y.npy", done.stderr)

    def test_bad_input_gets_one_message_and_no_output(self):
        good = {"experts": 4, "top_k": 2, "gate": SOFTMAX}
        groups = {**SOFTMAX, "groups": 3, "top_groups": 1, "group_score": "max"}
        logits = noise(2, 3, 4)
        for phrases, settings, arrays in [
            (["case.json", '"topk"'], {**good, "topk": 2}, {"logits": logits}),
            (["case.json", "groups is 3"], {**good, "gate": groups}, {"logits": logits}),
            (["case.json", "factor is -1"], {**good, "capacity": {"factor": -1}}, {"logits": logits}),
            (["logits.npy", "No such file"], good, {}),
            (["logits.npy", "(4, 6)"], good, {"logits": noise(4, 6)}),
            (["logits.npy", "truncated"], good, {"logits": ((10**12, 4), [1])}),
            (["bias.npy", "(5,)"], good, {"logits": logits, "bias": noise(5)}),
            (["mask.npy", "(3, 2)", "(2, 3)"], good, {"logits": logits, "mask": ((3, 2), [1] * 6)}),
            (["w_down.npy", "[4, 3, 2]"], good, {**layer_arrays(2, 4), "w_down": noise(4, 2, 3)}),
        ]:
            with self.subTest(phrases):
                self.assert_refused(self.make_case(settings, **arrays), phrases, layout="3")
        self.assert_refused(self.make_case(good, logits=logits), ["16x8"], "--what-if", "16")

    @unittest.skipUnless(MPIEXEC, "built without MPI")
    def test_mpi_ranks_agree_with_one_rank_and_fail_together(self):
        case = self.make_case(
            {"experts": 5, "top_k": 3, "gate": SOFTMAX}, **layer_arrays(tokens=7, experts=5)
        )
        alone = self.outputs(case, "--combine", "by-choice")
        self.assertEqual(self.outputs(case, "--combine", "by-choice", mpi_ranks=3), alone)
        self.assert_refused(self.make_case({"experts": 0}), ["case.json", "experts is 0"], mpi_ranks=3)


if __name__ == "__main__":
    unittest.main()
