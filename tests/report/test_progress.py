from written_runs import updates, write_run

from sayso.report.progress import progress


def test_a_line_shows_the_policys_success_and_only_where_it_is_defined(capsys):
    lucky = {"steps": 8, "success": 1.0, "return": 0.9}
    with progress(0, 4) as show:
        show({"update": 1, **lucky, "policy_success": 0.25, "policy_return": 0.2})
        show({"update": 2, **lucky})
        show({"update": 3, **lucky, "policy_return": 0.5, "has_success": False})
        show({"update": 4, **lucky, "policy_return": 0.0, "policy_success": 0.0})
    assert capsys.readouterr().out.splitlines() == [
        "update 1/4  steps 8  success 0.250  return 0.200",
        "update 2/4  steps 8",
        "update 3/4  steps 8  return 0.500",
        "update 4/4  steps 8  return 0.000",
    ]


def test_findings_are_warnings_and_go_on_across_a_resume(tmp_path, caplog):
    lines = updates([0.0] * 8, flat_groups=1.0, mixed_groups=0.5)
    with progress(3, 8, write_run(tmp_path / "run", lines[:3])) as show:
        assert ["different problems" in message for message in caplog.messages] == [True]
        for line in lines[3:]:
            show(line)
    assert len(caplog.messages) == 2
    assert caplog.messages[1].startswith("From update 1, groups give no signal")


def test_a_short_run_is_warned_about_at_its_end(caplog):
    with progress(0, 2) as show:
        for line in updates([0.0, 0.0], flat_groups=1.0, cut_share=0.75):
            show(line)
        assert not caplog.messages
    assert [message.split(", ")[1] for message in caplog.messages] == [
        "groups give no signal",
        "most replies are cut at the length limit: if they should finish",
    ]
