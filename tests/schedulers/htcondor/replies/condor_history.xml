<?xml version="1.0"?>
<!DOCTYPE classads SYSTEM "classads.dtd">
<classads>

<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>14</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278844</i></a>
    <a n="ExitBySignal"><b v="t"/></a>
    <a n="ExitSignal"><i>15</i></a>
    <a n="JobCurrentStartDate"><i>1798278829</i></a>
    <a n="JobStatus"><i>3</i></a>
    <a n="LastRejMatchReason"><s>no match found </s></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="RemoveReason"><s>via condor_rm (by user nobody)</s></a>
    <a n="ResidentSetSize"><i>4500</i></a>
    <a n="ResidentSetSize_RAW"><i>4488</i></a>
</c>

<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>23</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278832</i></a>
    <a n="ExitBySignal"><b v="t"/></a>
    <a n="ExitSignal"><i>15</i></a>
    <a n="JobCurrentStartDate"><i>1798278830</i></a>
    <a n="JobStatus"><i>3</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="RemoveReason"><s>The job attribute PeriodicRemove expression 'MemoryUsage &gt; 1' evaluated to TRUE</s></a>
    <a n="ResidentSetSize"><i>4500</i></a>
    <a n="ResidentSetSize_RAW"><i>4456</i></a>
</c>

<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>22</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278831</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="ExitCode"><i>0</i></a>
    <a n="JobCurrentStartDate"><i>1798278830</i></a>
    <a n="JobStatus"><i>4</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="ResidentSetSize"><i>0</i></a>
    <a n="ResidentSetSize_RAW"><i>0</i></a>
</c>

<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>21</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278831</i></a>
    <a n="ExitBySignal"><b v="t"/></a>
    <a n="ExitSignal"><i>9</i></a>
    <a n="JobCurrentStartDate"><i>1798278830</i></a>
    <a n="JobStatus"><i>4</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="ResidentSetSize"><i>0</i></a>
    <a n="ResidentSetSize_RAW"><i>0</i></a>
</c>

<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>20</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278831</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="ExitCode"><i>3</i></a>
    <a n="JobCurrentStartDate"><i>1798278830</i></a>
    <a n="JobStatus"><i>4</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="ResidentSetSize"><i>4750</i></a>
    <a n="ResidentSetSize_RAW"><i>4740</i></a>
</c>

</classads>

