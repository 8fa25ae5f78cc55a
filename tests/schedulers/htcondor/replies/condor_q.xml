<?xml version="1.0"?>
<!DOCTYPE classads SYSTEM "classads.dtd">
<classads>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>14</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278829</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="JobCurrentStartDate"><i>1798278829</i></a>
    <a n="JobStatus"><i>2</i></a>
    <a n="LastRejMatchReason"><s>no match found </s></a>
    <a n="NumJobStarts"><i>0</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
</c>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>14</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278844</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="HoldReason"><s>via condor_hold (by user nobody)</s></a>
    <a n="HoldReasonCode"><i>1</i></a>
    <a n="JobCurrentStartDate"><i>1798278829</i></a>
    <a n="JobStatus"><i>5</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>1</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="ResidentSetSize"><i>4500</i></a>
    <a n="ResidentSetSize_RAW"><i>4296</i></a>
</c>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>15</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278832</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="HoldReason"><s>Error from slot1_3@localhost: memory usage exceeded request_memory</s></a>
    <a n="HoldReasonCode"><i>21</i></a>
    <a n="JobCurrentStartDate"><i>1798278829</i></a>
    <a n="JobStatus"><i>5</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="ResidentSetSize"><i>425000</i></a>
    <a n="ResidentSetSize_RAW"><i>401792</i></a>
</c>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>16</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278831</i></a>
    <a n="ExitBySignal"><b v="t"/></a>
    <a n="ExitSignal"><i>15</i></a>
    <a n="HoldReason"><s>The job exceeded allowed job duration of 00:02</s></a>
    <a n="HoldReasonCode"><i>46</i></a>
    <a n="JobCurrentStartDate"><i>1798278829</i></a>
    <a n="JobStatus"><i>5</i></a>
    <a n="NumJobStarts"><i>1</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
    <a n="ResidentSetSize"><i>4500</i></a>
    <a n="ResidentSetSize_RAW"><i>4272</i></a>
</c>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>17</i></a>
    <a n="EnteredCurrentStatus"><i>1798278829</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="JobStatus"><i>1</i></a>
    <a n="LastRejMatchReason"><s>no match found </s></a>
    <a n="NumJobStarts"><i>0</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
</c>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>18</i></a>
    <a n="CpusProvisioned"><i>1</i></a>
    <a n="EnteredCurrentStatus"><i>1798278831</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="HoldReason"><s>Error from slot1_5@localhost: Failed to open '/nonexistent/x' as standard output: No such file or directory (errno 2)</s></a>
    <a n="HoldReasonCode"><i>7</i></a>
    <a n="JobCurrentStartDate"><i>1798278830</i></a>
    <a n="JobStatus"><i>5</i></a>
    <a n="LastRejMatchReason"><s>no match found </s></a>
    <a n="NumJobStarts"><i>0</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
</c>
<c>
    <a n="AirflowHpc"><s>hpc-0123456789abcdef</s></a>
    <a n="ClusterId"><i>19</i></a>
    <a n="EnteredCurrentStatus"><i>1798278829</i></a>
    <a n="ExitBySignal"><b v="f"/></a>
    <a n="HoldReason"><s>submitted on hold at user's request</s></a>
    <a n="HoldReasonCode"><i>15</i></a>
    <a n="JobStatus"><i>5</i></a>
    <a n="NumJobStarts"><i>0</i></a>
    <a n="ProcId"><i>0</i></a>
    <a n="RemoteSysCpu"><r>0.0</r></a>
    <a n="RemoteUserCpu"><r>0.0</r></a>
</c>
</classads>
