"""`junit.xml`: each of the gate's checks as a test case."""

import re
from xml.etree import ElementTree

from gradsight.app.analyses.compare.record import CompareRecord

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit(record: CompareRecord) -> str:
    failures = sum(not check.passed for check in record.checks)
    counts = {"tests": str(len(record.checks)), "failures": str(failures), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="gradsight compare")
    for check in record.checks:
        case = ElementTree.SubElement(
            suite, "testcase", classname="gradsight.compare", name=check.name
        )
        if check.passed:
            ElementTree.SubElement(case, "system-out").text = check.reason
        else:
            ElementTree.SubElement(case, "failure", message=check.reason).text = check.reason
    ElementTree.SubElement(suite, "system-out").text = record.summary
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    # XML has no way to write these characters, so they are spelled out.
    text = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
