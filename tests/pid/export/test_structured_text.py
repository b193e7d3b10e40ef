"""Parse the Structured Text, and run the tree on a small, strictly typed interpreter."""

import csv
import io
import math
import operator

import numpy as np
import pytest
import tree_sitter
import tree_sitter_iec61131_3_st as grammar

import qcontrol
from qcontrol.pid.controller import Controller
from qcontrol.pid.gains import Gains

PARSER = tree_sitter.Parser(tree_sitter.Language(grammar.language()))
REAL_TYPES = {"REAL": np.float32, "LREAL": np.float64}
INTEGER_RANGES = {"USINT": range(2**8), "UINT": range(2**16), "UDINT": range(2**32)}
INTEGER_RANGES["DINT"] = range(-(2**31), 2**31)
IGNORED_NODES = ("comment", "empty_statement")
FUNCTIONS = {"ABS": abs, "MIN": min, "MAX": max, "LIMIT": lambda lo, x, hi: min(max(x, lo), hi)}
OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"=": operator.eq, "<>": operator.ne, "AND": operator.and_, "OR": operator.or_},
}


def prune_tree(node):
    """Turn a parse tree into (rule, *children), without its keywords and punctuation."""
    if not node.named_children:
        return node.type, node.text.decode()
    has_operators = node.type in ("unary_expression", "binary_expression")
    children = node.children if has_operators else node.named_children
    return node.type, *(prune_tree(child) for child in children if child.type not in IGNORED_NODES)


def require_same_type(*values):
    """Reject a mix of booleans, integers and reals, as a strict compiler does."""
    assert len({np.asarray(value).dtype for value in values}) == 1, values
    return values


class ProgramUnit:
    """An instance of a program or a function block."""

    def __init__(self, source, real, block=None):
        root = PARSER.parse(source.encode("ascii")).root_node
        assert not root.has_error
        ((_, _, *parts),) = prune_tree(root)[1:]
        self.real, self.values, self.types, self.read_only_names = REAL_TYPES[real], {}, {}, set()
        self.body = [part for part in parts if not part[0].startswith("var_")]
        for section, *lines in (part for part in parts if part[0].startswith("var_")):
            is_read_only = section == "var_input" or lines[0][0] == "var_qualifier_list"
            for _, *words in (line for line in lines if line[0] == "variable_declaration"):
                type_index = next(
                    (type_index for type_index, word in enumerate(words) if "_type" in word[0]), 1
                )
                for _, name in words[:type_index]:
                    self.declare_variable(name, words[type_index], words[type_index + 1 :], block)
                    self.read_only_names |= {name} if is_read_only else set()

    def declare_variable(self, name, spec, initial, block):
        assert name.upper() not in map(str.upper, self.values), "names ignore letter case"
        kind = self.types[name] = spec[2][1] if spec[0] == "array_type" else spec[1]
        items = [self.check_type(name, self.evaluate_expression(child)) for child in initial]
        if spec[0] == "array_type":
            first, last = map(self.evaluate_expression, spec[1][1:])
            self.values[name] = dict(zip(range(first, last + 1), items, strict=True))
        elif items:
            (self.values[name],) = items
        elif kind in REAL_TYPES:
            self.values[name] = REAL_TYPES[kind](0)
        else:
            self.values[name] = (
                False if kind == "BOOL" else 0 if kind in INTEGER_RANGES else block[kind]
            )

    def check_type(self, name, value):
        kind = self.types[name]
        if kind in INTEGER_RANGES:
            assert type(value) is int and value in INTEGER_RANGES[kind], (name, value)
        else:
            assert isinstance(value, REAL_TYPES.get(kind, (bool, np.bool_))), (name, value)
        return value

    def __call__(self, **inputs):
        self.values |= {name: self.check_type(name, value) for name, value in inputs.items()}
        any(map(self.run_statement, self.body))
        return self.values

    def run_statement(self, node):
        """Run a statement, and return whether it executed RETURN."""
        match node:
            case ("assignment_statement", ("identifier", name), value):
                assert name not in self.read_only_names
                self.values[name] = self.check_type(name, self.evaluate_expression(value))
            case ("if_statement" | "elsif_clause", condition, *parts):
                others = [part for part in parts if part[0].endswith("_clause")]
                if require_same_type(self.evaluate_expression(condition), True)[0]:
                    return any(map(self.run_statement, parts[: len(parts) - len(others)]))
                return bool(others) and self.run_statement((*others[0], *others[1:]))
            case ("else_clause", *body):
                return any(map(self.run_statement, body))
            case ("for_statement", (_, name), first, last, *body):
                for count in range(
                    self.evaluate_expression(first), self.evaluate_expression(last) + 1
                ):
                    self.values[name] = self.check_type(name, count)
                    assert not any(map(self.run_statement, body))
            case ("invocation_statement", (_, (_, name), (_, *inputs))):
                self.values[name](
                    **{key: self.evaluate_expression(value) for _, (_, key), value in inputs}
                )
            case _:
                assert node[0] == "return_statement"
                return True
        return False

    def evaluate_expression(self, node):
        match node:
            case ("identifier", name):
                return self.values[name]
            case ("real_literal", digits):
                assert "." in digits
                return self.real(digits)
            case ("integer_literal", digits):
                return int(digits)
            case ("boolean_literal", word):
                return word == "TRUE"
            case ("parenthesized_expression", value):
                return self.evaluate_expression(value)
            case ("unary_expression", (_, "NOT"), value):
                return not require_same_type(self.evaluate_expression(value), True)[0]
            case ("binary_expression", left, (_, symbol), right):
                return OPERATORS[symbol](
                    *require_same_type(
                        self.evaluate_expression(left), self.evaluate_expression(right)
                    )
                )
            case ("index_expression", array, index):
                return self.evaluate_expression(array)[
                    require_same_type(self.evaluate_expression(index), 0)[0]
                ]
            case ("member_access_expression", block, field):
                return self.evaluate_expression(block).evaluate_expression(field)
            case ("call_expression", (_, name), (_, *inputs)):
                return FUNCTIONS[name](*require_same_type(*map(self.evaluate_expression, inputs)))
        raise AssertionError(f"not a known expression: {node}")


def run_test_program(files, real, prefix="qc"):
    block = ProgramUnit(files[f"{prefix}_controller.st"], real)
    blocks = {f"{prefix.upper()}_CONTROLLER": block}
    program = ProgramUnit(files[f"{prefix}_controller_test.st"], real, blocks)
    for _ in csv.DictReader(io.StringIO(files[f"{prefix}_vectors.csv"].decode("utf-8-sig"))):
        assert not program.values["Done"]
        program()
    assert program.values["Done"]
    return program.values


def test_function_block_matches_python_vectors(controller):
    files = qcontrol.export(controller, "st").files
    block = ProgramUnit(files["qc_controller.st"], "LREAL")
    rows = list(csv.DictReader(io.StringIO(files["qc_vectors.csv"].decode())))
    assert {row["mode"] for row in rows} == {"automatic", "manual", "reset"}
    assert len({row["output"] for row in rows}) > 100
    for row in rows:
        actual = block(
            Setpoint=np.float64(row["setpoint"]),
            Measurement=np.float64(row["measurement"]),
            ManualOutput=np.float64(row["manual_output"]),
            Manual=row["mode"] == "manual",
            Reset=row["mode"] == "reset",
        )
        assert actual["Output"] == pytest.approx(float(row["output"]), abs=1e-9, rel=0)
        assert actual["Fault"] == int(row["fault"])


@pytest.mark.parametrize(("kind", "real"), [("measurement", "LREAL"), ("stepwise", "REAL")])
def test_verification_program_passes(controller_factories, kind, real):
    files = qcontrol.export(
        controller_factories[kind](), "st", prefix="Oven", float32=real == "REAL"
    ).files
    assert run_test_program(files, real, "Oven")["Passed"]


@pytest.mark.parametrize(
    "statement", ["SteadyOutput := PreviousMean;", "HeldCount := HeldCount + 1;"]
)
def test_verification_program_detects_broken_fault_timeout(controller_factories, statement):
    files = qcontrol.export(controller_factories["fixed"](), "st").files
    files["qc_controller.st"] = files["qc_controller.st"].replace(statement, "Drift := 0.0;")
    assert not run_test_program(files, "LREAL")["Passed"]


def test_verification_program_passes_with_poor_fit_warning(controller_factories, adversarial_unit):
    controller = controller_factories["fixed"]().replace(poor_fit_reasons=[adversarial_unit])
    assert run_test_program(qcontrol.export(controller, "st").files, "LREAL")["Passed"]


def test_verification_program_detects_wrong_gain(controller_factories):
    files = qcontrol.export(controller_factories["output-change"](), "st", float32=True).files
    files["qc_controller.st"] = files["qc_controller.st"].replace(":= 0.4;", ":= 0.404;")
    actual = run_test_program(files, "REAL")
    assert actual["Failures"] > 0 and not actual["Passed"]


@pytest.mark.parametrize("timeout", [0, 1])
def test_function_block_matches_python_on_nan_without_reset(controller_factories, timeout):
    controller = controller_factories["clamped"]().replace(fault_timeout=timeout)
    block = ProgramUnit(qcontrol.export(controller, "st").files["qc_controller.st"], "LREAL")
    for reading in [math.nan, 20, 21, math.inf, 22, 23]:
        actual = block(Setpoint=np.float64(30), Measurement=np.float64(reading))
        expected = controller.update(30, reading), controller.fault, controller.faults
        assert (actual["Output"], actual["Fault"], actual["Faults"]) == expected


def test_function_block_integrates_error_below_real_resolution():
    files = qcontrol.export(Controller(Gains(0.001, 0.001), 0.001), "st", float32=True).files
    block, real = ProgramUnit(files["qc_controller.st"], "REAL"), np.float32
    block(Reset=True, Measurement=real(20), ManualOutput=real(80))
    for _ in range(500):
        actual = block(Reset=False, Setpoint=real(21))
    assert actual["Output"] == pytest.approx(80.0015, abs=2e-5)
