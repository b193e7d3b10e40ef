from plants import Demand, InventoryParameters
from qcontrol.studies.tasks.inventory import create_inventory_task


def test_compact_task_run_key_includes_horizon_of_restock_agent():
    task = create_inventory_task(
        Demand.poisson(10), InventoryParameters(lead_time=4, holding=1, shortage=9)
    )
    assert task.get_agent(task.get_plant(None)).horizon == 10
    assert "horizon=10" in task.agent_description
