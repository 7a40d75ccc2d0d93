package workloads

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/podstate"
)

const mountData = "volumeMounts: [{name: data, mountPath: /data}],"

func TestTheOrderOfAnUpdate(t *testing.T) {
	for _, tc := range []struct {
		name, kind, spec, container string
		want                        []string
	}{
		{"the new pod is ready before the old one drains and stops", "Deployment", "", "",
			[]string{"0s start two", "3s stop one"}},
		{"minReadySeconds delays the stop", "Deployment", "minReadySeconds: 5,", "",
			[]string{"0s start two", "8s stop one"}},
		{"replicas are replaced one at a time", "Deployment", "replicas: 2,", "",
			[]string{"0s start two", "2s start two", "3s stop one", "5s stop one"}},
		{"Recreate waits for the old pod to go", "Deployment", "strategy: {type: Recreate},", "",
			[]string{"1s stop one", "2s start two"}},
		{"so does a host port", "Deployment", "", "ports: [{containerPort: 80, hostPort: 80}],",
			[]string{"1s stop one", "2s start two"}},
		{"so does a DaemonSet", "DaemonSet", "", "",
			[]string{"1s stop one", "2s start two"}},
		{"a StatefulSet goes from its highest ordinal", "StatefulSet", "replicas: 2,", "",
			[]string{"1s stop web-1:one", "2s start web-1:two", "5s stop web-0:one", "6s start web-0:two"}},
		{"a partition keeps the lower ordinals", "StatefulSet", "replicas: 2, updateStrategy: {rollingUpdate: {partition: 1}},", "",
			[]string{"1s stop web-1:one", "2s start web-1:two"}},
		{"OnDelete replaces nothing", "StatefulSet", "updateStrategy: {type: OnDelete},", "", nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			inFakeTime(t, func(m *machine) {
				m.apply(service, replicated(tc.kind, "one", tc.spec, tc.container))
				m.wait(time.Minute)
				m.takeEvents()
				m.apply(service, replicated(tc.kind, "two", tc.spec, tc.container))
				m.wait(time.Hour)
				m.expect(tc.want...)
				m.expectPhase(Ready, "is ready")
			})
		})
	}
}

func TestAVersionThatMissesItsDeadlineIsUndoneForGood(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		const spec = "progressDeadlineSeconds: 30, strategy: {type: Recreate},"
		m.apply(replicated("Deployment", "one", spec, ""))
		m.wait(time.Minute)
		m.takeEvents()
		m.apply(replicated("Deployment", "broken", spec, ""))
		m.wait(time.Minute)
		m.expect("0s stop one", "1s start broken", "31s stop broken", "32s start one")
		m.reboot()
		m.wait(time.Hour)
		m.expect()
		m.expectPhase(Undone, "runs revision 1 again")
	})
}

func TestTheTimeThatAnOldPodTakesToStopDoesNotCountAgainstTheNewOne(t *testing.T) {
	for kind, spec := range map[string]string{"StatefulSet": "replicas: 2,", "Deployment": "replicas: 2, strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}},"} {
		inFakeTime(t, func(m *machine) {
			m.apply(replicated(kind, "one", spec, ""))
			m.wait(time.Minute)
			m.change(func() { m.stopTime = defaultProgressDeadline + time.Minute })
			m.apply(replicated(kind, "two", spec, ""))
			m.wait(2*m.stopTime - 30*time.Second)
			m.change(func() { // The first new pod is unready for a moment.
				for _, pod := range m.pods {
					pod.readyAt = time.Time{}
					m.runLocked(pod)
				}
			})
			m.wait(time.Hour)
			m.expectPhase(Ready, "at revision 2")
		})
	}
}

func TestAnUpdatesDeadlineDoesNotRunWhileItHasNoReplicas(t *testing.T) {
	for kind, want := range map[string]string{"Deployment": "0s start two", "StatefulSet": "0s start web-0:two"} {
		for _, order := range [][]struct {
			image    string
			replicas int
		}{{{"one", 0}, {"two", 0}}, {{"two", 1}, {"two", 0}}} {
			inFakeTime(t, func(m *machine) {
				m.apply(replicated(kind, "one", "", ""))
				m.wait(time.Minute)
				for _, step := range order {
					m.apply(replicated(kind, step.image, fmt.Sprintf("replicas: %d,", step.replicas), ""))
				}
				m.wait(time.Hour)
				m.takeEvents()
				m.apply(replicated(kind, "two", "", ""))
				m.wait(time.Hour)
				m.expect(want)
				m.expectPhase(Ready, "at revision 2")
			})
		}
	}
}

func TestAnUpdatesDeadlineDoesNotRunBeforeThePodsAreKnown(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		report := func(phase v1.PodPhase) {
			m.change(func() {
				for _, pod := range m.pods {
					pod.phase = phase
				}
			})
		}
		m.apply(replicated("Deployment", "one", "", ""))
		m.wait(time.Minute)
		report("")
		m.apply(replicated("Deployment", "two", "", ""))
		m.wait(defaultProgressDeadline + time.Minute)
		report(v1.PodRunning)
		m.wait(time.Hour)
		m.expectPhase(Ready, "at revision 2")
	})
}

func TestPodsThatComeBackAfterAScaleDownCountAsProgress(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		deploy := func(image string, replicas int, wait time.Duration) {
			m.apply(replicated("StatefulSet", image, fmt.Sprintf("replicas: %d, minReadySeconds: 240,", replicas), ""))
			m.wait(wait)
		}
		deploy("one", 5, time.Hour)
		deploy("two", 5, 13*time.Minute) // Three pods are updated.
		deploy("two", 0, time.Minute)
		deploy("two", 5, time.Hour)
		m.expectPhase(Ready, "at revision 2")
	})
}

func TestAnUpdatesDeadlineStartsAgainOnceThePodsAreKnownAfterAReboot(t *testing.T) {
	for image, want := range map[string]Phase{"two": Ready, "broken": Undone} {
		inFakeTime(t, func(m *machine) {
			m.apply(replicated("Deployment", "one", "", ""))
			m.wait(time.Minute)
			m.apply(replicated("Deployment", image, "", ""))
			m.wait(time.Second)
			m.change(func() { // The runtime is away.
				for _, pod := range m.pods {
					pod.phase = ""
					pod.boot++
				}
			})
			m.restartAgent()
			m.wait(defaultProgressDeadline + time.Minute)
			m.change(func() {
				for _, pod := range m.pods {
					pod.phase, pod.readyAt = v1.PodRunning, time.Time{}
					m.runLocked(pod)
				}
			})
			m.wait(time.Hour)
			m.expectPhase(want, "revision 2")
		})
	}
}

func TestAPausedUpdateReplacesNoPodAndMissesNoDeadline(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		deploy := func(image, spec string) {
			m.takeEvents()
			m.apply(replicated("Deployment", image, "progressDeadlineSeconds: 30,"+spec, ""))
		}
		deploy("one", "replicas: 2,")
		m.wait(time.Minute)
		deploy("two", "replicas: 2,")
		deploy("two", "replicas: 2, paused: true,")
		m.wait(time.Hour)
		m.expect()
		m.expectPhase(Progressing, "is paused in revision 2, with 1 of 2 pods updated")

		deploy("two", "replicas: 4, paused: true,")
		m.wait(time.Minute)
		m.expect("0s start one")
		deploy("two", "replicas: 2, paused: true,")
		m.wait(time.Minute)
		m.expect("0s stop one", "0s stop two")
		deploy("two", "replicas: 2,")
		m.wait(time.Minute)
		m.expectPhase(Ready, "at revision 2")

		deploy("broken", "replicas: 2,")
		deploy("broken", "replicas: 2, paused: true,")
		m.wait(time.Hour)
		m.expect()
		deploy("broken", "replicas: 2,")
		m.wait(time.Hour)
		m.expect("30s stop broken")
	})
}

func TestAPauseWhileTheOldPodStopsStartsNoNewVersion(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		const spec = "strategy: {type: Recreate},"
		m.apply(replicated("Deployment", "one", spec, ""))
		m.wait(time.Minute)
		m.takeEvents()
		m.apply(replicated("Deployment", "two", spec, ""))
		m.apply(replicated("Deployment", "two", spec+"paused: true,", ""))
		m.wait(time.Hour)
		m.expect("0s stop one", "1s start one")
	})
}

func TestAVersionThatMayHaveChangedAClaimIsNotUndone(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		const spec = "progressDeadlineSeconds: 30, strategy: {type: Recreate},"
		m.apply(claim, replicated("Deployment", "one", spec, mountData))
		m.wait(time.Minute)
		m.takeEvents()
		m.apply(claim, replicated("Deployment", "broken", spec, mountData))
		m.wait(time.Hour)
		m.expect("0s stop one", "1s start broken")
		m.expectPhase(Failed, "may have changed a claim's data")
		m.apply(claim, replicated("Deployment", "one", spec, mountData))
		m.wait(time.Minute)
		m.expect("0s stop broken", "1s start one")
	})
}

func TestAStatefulSetThatMayHaveChangedAHostFolderIsNotUndone(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		set := func(image string) string {
			return strings.Replace(replicated("StatefulSet", image, "", mountData), "containers:", "volumes: [{name: data, hostPath: {path: /srv}}], containers:", 1)
		}
		m.apply(set("one"))
		m.wait(time.Minute)
		m.takeEvents()
		m.apply(set("broken"))
		m.wait(time.Hour)
		m.expect("0s stop web-0:one", "1s start web-0:broken")
		m.expectPhase(Failed, "other stored data")
	})
}

func TestAnOldPodStopsFirstOnlyOnceTheNewOneCanStart(t *testing.T) {
	const needsSecret = "envFrom: [{secretRef: {name: login}}],"
	for name, manifestOf := range map[string]func(image, container string) string{
		"Recreate":    func(i, c string) string { return replicated("Deployment", i, "strategy: {type: Recreate},", c) },
		"StatefulSet": func(i, c string) string { return replicated("StatefulSet", i, "", c) },
		"bare Pod": func(i, c string) string {
			return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {containers: [{%s name: c, image: %s}]}}`, c, i)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeTime(t, func(m *machine) {
				m.apply(manifestOf("one", ""))
				m.wait(time.Minute)
				m.takeEvents()
				m.apply(manifestOf("absent", ""))
				m.reboot()
				m.wait(time.Hour)
				m.expectPhase(Progressing, "image absent is not present")
				m.apply(manifestOf("two", needsSecret))
				m.wait(time.Hour)
				m.expectPhase(Progressing, "no manifest defines Secret default/login")
				m.expect()
				m.apply(secret, manifestOf("two", needsSecret))
				m.wait(time.Minute)
				m.expectPhase(Ready, "")
				if events := m.takeEvents(); len(events) != 2 {
					t.Errorf("got %q, want a stop and a start", events)
				}
			})
		})
	}
}

func TestChangingABarePodsLabelsReplacesNothing(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		const pod = `{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {tier: %s}}, spec: {containers: [{name: c, image: one}]}}`
		for _, tier := range []string{"a", "b", "a", "c"} {
			m.apply(fmt.Sprintf(pod, tier))
			m.restartAgent()
			if got := m.AllSnapshots()[0].Pod.Labels["tier"]; got != tier {
				t.Errorf("the label is %q, want %q", got, tier)
			}
		}
		m.expect("0s start one")
	})
}

func TestABarePodThatReadsItsLabelsIsReplacedWhenTheyChange(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		const pod = `{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {tier: %s}}, spec: {containers: [{name: c, image: one}],
  volumes: [{name: facts, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}]}}`
		m.apply(fmt.Sprintf(pod, "a"))
		m.apply(fmt.Sprintf(pod, "b"))
		m.expect("0s start one", "0s stop one", "0s start one")
	})
}

func TestAWorkloadIsRemovedOnlyOnEvidence(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("Deployment", "one", "", ""))
		m.manager.Update(source.Report{Source: podstate.FromFile, Incomplete: true})
		m.wait(time.Minute)
		m.manager.Update(source.Report{Source: podstate.FromFile, Unknown: []string{"app.yaml"}})
		m.wait(time.Minute)
		m.apply("# nothing")
		m.wait(time.Minute)
		m.expect("0s start one", "120s stop one")
		if files, _ := os.ReadDir(filepath.Join(m.dir, "workloads", "state")); len(files) > 0 {
			t.Errorf("records are left: %v", files)
		}
	})
}

// This is what a stricter release, or a time zone that has gone, does to a recorded manifest.
func TestAWorkloadThatIsNoLongerValidRunsOn(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(cronJob("forever", `schedule: "* * * * *", concurrencyPolicy: Forbid,`))
		m.wait(90 * time.Second)
		parsed, err := manifest.ParseAccepted("app.yaml", []byte(cronJob("forever", `schedule: "* * * * *", timeZone: No/Where,`)), manifest.Standalone)
		if err != nil || !parsed.Partial {
			m.t.Fatalf("got %+v, %v; want a partial manifest", parsed, err)
		}
		m.manager.Update(source.Report{Source: podstate.FromFile, Workloads: parsed.Workloads, Partial: []string{"app.yaml"}})
		m.wait(time.Hour)
		m.expect("60s start forever")
	})
}

func TestStopLastsUntilStartAndRestartRolls(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("Deployment", "one", "", ""))
		m.wait(10 * time.Second)
		m.do(Stop, "Deployment", "web")
		m.wait(10 * time.Second)
		m.reboot()
		m.wait(10 * time.Second)
		m.expectPhase(Stopped, "")
		m.do(Start, "Deployment", "web")
		m.wait(10 * time.Second)
		m.do(Restart, "Deployment", "web")
		m.wait(10 * time.Second)
		m.expect("0s start one", "10s stop one", "30s start one", "40s start one", "42s stop one")
	})
}

func TestRecreateWaitsForAStoppingPodOfTheSameRevision(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(claim, replicated("Deployment", "one", "strategy: {type: Recreate},", mountData))
		m.wait(10 * time.Second)
		m.do(Stop, "Deployment", "web")
		m.wait(time.Millisecond)
		m.do(Start, "Deployment", "web")
		m.wait(10 * time.Second)
		m.expect("0s start one", "10s stop one", "11s start one")
	})
}

func TestAnEvictedPodIsReplacedWithBackOff(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("Deployment", "one", "", ""))
		for range 2 {
			m.wait(time.Minute)
			m.change(func() {
				for _, pod := range m.pods {
					pod.phase, pod.termination = v1.PodFailed, &podstate.Termination{Cause: podstate.Disrupted, Reason: podstate.Evicted}
				}
			})
		}
		m.wait(time.Minute)
		m.expect("0s start one", "60s start one", "130s start one")
	})
}

func TestAClaimGoesOnlyByCommandAndNotWhileInUse(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		t := m.t
		const templates = "volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}],"
		m.apply(replicated("StatefulSet", "one", templates, mountData))
		name, dir := types.NamespacedName{Namespace: "default", Name: "data-web-0"}, filepath.Join(m.dir, "claims/default/data-web-0")
		m.do(Stop, "StatefulSet", "web")
		m.wait(time.Minute)
		if err := m.manager.DeleteClaim(t.Context(), name); err == nil || !strings.Contains(err.Error(), "in use by statefulset/web") {
			t.Errorf("deleting a stopped StatefulSet's claim gave %v", err)
		}
		m.apply("# nothing")
		m.wait(time.Hour)
		if _, err := os.Stat(dir); err != nil {
			t.Fatal(err)
		}
		if err := m.manager.DeleteClaim(t.Context(), name); err != nil {
			t.Fatal(err)
		}
		if left, _ := os.ReadDir(filepath.Dir(dir)); len(left) > 0 {
			t.Errorf("%v is left", left)
		}
	})
}

func TestAClaimStaysWhileAPodWithUnknownVolumesStops(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(claim, replicated("Deployment", "one", "", mountData))
		m.wait(time.Minute)
		m.damageRecord("Deployment default/web")
		for _, pod := range m.pods {
			pod.orphan = true
		}
		m.text = "# nothing"
		m.start()
		name := types.NamespacedName{Namespace: "default", Name: "data"}
		if err := m.manager.DeleteClaim(m.t.Context(), name); err == nil || !strings.Contains(err.Error(), "is still stopping") {
			m.t.Errorf("deleting the claim gave %v", err)
		}
		m.wait(time.Minute)
		if err := m.manager.DeleteClaim(m.t.Context(), name); err != nil {
			m.t.Error(err)
		}
	})
}

func TestADeletionOfAClaimThatWasCutOffIsFinished(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(claim)
		namespace := filepath.Join(m.dir, "claims/default")
		if err := os.MkdirAll(filepath.Join(namespace, deletedPrefix+"1/data"), 0o700); err != nil {
			m.t.Fatal(err)
		}
		m.restartAgent()
		m.wait(time.Second)
		if left, _ := os.ReadDir(namespace); len(left) != 1 || left[0].Name() != "data" {
			m.t.Errorf("%v is left, want only the claim", left)
		}
	})
}

func TestJobs(t *testing.T) {
	for _, tc := range []struct {
		name, manifest string
		phase          Phase
		want           []string
	}{
		{"a finished Job does not run again, even after its time to live", job("succeeds", "ttlSecondsAfterFinished: 5,"), Complete,
			[]string{"0s start succeeds"}},
		{"parallelism bounds the pods", job("succeeds", "completions: 3, parallelism: 2,"), Complete,
			[]string{"0s start succeeds", "0s start succeeds", "3s start succeeds"}},
		{"each index runs once", job("succeeds", "completions: 2, completionMode: Indexed,"), Complete,
			[]string{"0s start once-0:succeeds", "3s start once-1:succeeds"}},
		{"failures back off up to the limit", job("fails", "backoffLimit: 2,"), Failed,
			[]string{"0s start fails", "13s start fails", "36s start fails"}},
		{"the deadline stops the pods", job("forever", "activeDeadlineSeconds: 20,"), Failed,
			[]string{"0s start forever", "20s stop forever"}},
		{"a suspended Job makes no pod", job("succeeds", "suspend: true,"), Stopped, nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			inFakeTime(t, func(m *machine) {
				m.apply(tc.manifest)
				m.wait(time.Hour)
				m.reboot()
				m.wait(time.Hour)
				m.expect(tc.want...)
				m.expectPhase(tc.phase, "")
			})
		})
	}
}

// Fake time begins at midnight UTC.
func TestCronJobs(t *testing.T) {
	const everyMinute = `schedule: "* * * * *",`
	for _, tc := range []struct {
		name, manifest string
		want           []string
	}{
		{"Allow overlaps", cronJob("forever", everyMinute), []string{"60s start forever", "120s start forever"}},
		{"Forbid skips", cronJob("forever", everyMinute+"concurrencyPolicy: Forbid,"), []string{"60s start forever"}},
		{"Replace stops the old job first", cronJob("forever", everyMinute+"concurrencyPolicy: Replace,"),
			[]string{"60s start forever", "120s stop forever", "121s start forever"}},
		{"the time zone counts", cronJob("succeeds", `schedule: "1 9 * * *", timeZone: Asia/Tokyo,`), []string{"60s start succeeds"}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			inFakeTime(t, func(m *machine) {
				m.apply(tc.manifest)
				m.wait(150 * time.Second)
				m.expect(tc.want...)
			})
		})
	}
}

func TestACronJobMakesUpForOneMissedStartWithinItsDeadline(t *testing.T) {
	for deadline, want := range map[string][]string{"": {"12600s start succeeds"}, "startingDeadlineSeconds: 60,": nil} {
		inFakeTime(t, func(m *machine) {
			m.apply(cronJob("succeeds", `schedule: "0 * * * *", timeZone: Etc/UTC,`+deadline))
			m.stop()
			m.wait(210 * time.Minute)
			m.start()
			m.wait(time.Minute)
			m.expect(want...)
		})
	}
}

func TestAnEditOfACronJobReachesOnlyLaterJobs(t *testing.T) {
	for _, tc := range []struct {
		before, after string
		want          []string
	}{
		{"", "activeDeadlineSeconds: 5,", []string{"60s start forever", "120s start forever", "125s stop forever"}},
		{"", "suspend: true,", []string{"60s start forever", "150s start forever"}},
		{"suspend: true,", "", []string{"90s start forever", "120s start forever"}}, // Nothing else could resume it.
	} {
		inFakeTime(t, func(m *machine) {
			with := func(fields string) string {
				return strings.Replace(cronJob("forever", `schedule: "* * * * *",`), jobSpec("forever", ""), jobSpec("forever", fields), 1)
			}
			m.apply(with(tc.before))
			m.wait(90 * time.Second)
			m.restartAgent()
			m.apply(with(tc.after))
			m.wait(time.Minute)
			m.apply(with(tc.before))
			m.expect(tc.want...)
		})
	}
}

func TestACronJobKeepsItsHistoryLimit(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(cronJob("succeeds", `schedule: "* * * * *",`))
		m.wait(330 * time.Second)
		if status := m.status(); len(status.Jobs) != 3 || len(status.Past) != 3 {
			t.Errorf("it has %d jobs and %d past pods, want 3 of each", len(status.Jobs), len(status.Past))
		}
	})
}

// The agent is killed at a random call to the pod set, or the machine at a random time.
func TestAKillAtAnyMomentLeavesAServingVersionAndRunsNoJobTwice(t *testing.T) {
	for seed := range uint64(16) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			inFakeTime(t, func(m *machine) {
				spec := fmt.Sprintf("replicas: %d, progressDeadlineSeconds: 20,", 1+random.IntN(3))
				m.apply(service, replicated("Deployment", "v0", spec, ""))
				m.wait(time.Minute)
				var bootedAt time.Time
				m.change(func() {
					m.onChange = func() {
						for _, pod := range m.pods {
							if pod.serving() {
								return
							}
						}
						if time.Since(bootedAt) > 2*time.Second {
							t.Errorf("nothing serves after %q", m.events)
						}
					}
				})
				for step := range 6 {
					image := fmt.Sprint("v", step+1)
					if random.IntN(3) == 0 {
						image = "broken"
					}
					m.change(func() { m.callsToLive = 1 + random.IntN(16) })
					m.apply(service, replicated("Deployment", image, spec, ""), job("succeeds", "completions: 4,"))
					m.wait(time.Duration(random.IntN(8000)) * time.Millisecond)
					m.change(func() { m.callsToLive = 0 })
					if random.IntN(3) == 0 {
						m.change(func() { bootedAt = time.Now() })
						m.reboot()
					} else {
						m.restartAgent()
					}
					m.wait(time.Duration(random.IntN(30)) * time.Second)
				}
				m.wait(time.Hour)
				for _, snapshot := range m.AllSnapshots() {
					if _, ready := readySince(snapshot); !ready {
						t.Errorf("%s is left, and is not ready", snapshot.Pod.Name)
					}
				}
				if runs := slices.DeleteFunc(m.takeEvents(), func(e string) bool { return !strings.HasSuffix(e, "start succeeds") }); len(runs) != 4 {
					t.Errorf("the Job's pods were %q, want 4", runs)
				}
			})
		})
	}
}
