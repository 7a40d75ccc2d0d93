package podset

import (
	"testing"
	"testing/synctest"
	"time"
)

// The set's behaviour with its workers is tested in package simulation.

func TestOnlyWorkThatIsNotTakenUpIsUnhealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set := New(Options{}) // It is not running, as if it hung.
		if time.Sleep(24 * time.Hour); set.Check() != nil {
			t.Errorf("an idle set: %v", set.Check())
		}
		set.ReplaceAPI(nil)
		if time.Sleep(backlogLimit); set.Check() != nil {
			t.Errorf("within the limit: %v", set.Check())
		}
		if time.Sleep(time.Second); set.Check() == nil {
			t.Error("healthy although work has waited beyond the limit")
		}
	})
}
