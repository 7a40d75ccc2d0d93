package pullrecords

import (
	"fmt"
	"os"
	"testing"

	"k8s.io/apimachinery/pkg/types"
)

func TestReadsTheFirstFormat(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v1")); err != nil {
		t.Fatal(err)
	}
	store := NewStore(dir, "later")
	if err := store.Load(t.Context()); err != nil {
		t.Fatal(err)
	}
	const id, repository = "sha256:45b7c731d314c5844d93c4876dc334fea89408962c38fab5303f80d2bc58e98a", "127.0.0.1:35993/ours"
	for name, tc := range map[string]struct {
		credential Credential
		want       bool
	}{
		"the Secret, edited":               {Credential{Secret: &Owner{UID: "c76eb49b-447f-42e7-830a-a99dcaccf331", Namespace: "default", Name: "login"}}, true},
		"a copy of its login":              {Credential{Secret: &Owner{}, Login: []byte(`["ann" "hunter2" "" ""]`)}, true},
		"a new Secret of its name":         {Credential{Secret: &Owner{UID: "new", Namespace: "default", Name: "login"}}, false},
		"an account with its UID and name": {Credential{Account: &Owner{UID: "c76eb49b-447f-42e7-830a-a99dcaccf331", Namespace: "default", Name: "login"}}, false},
		"a pod with no login at all":       {Credential{}, false},
	} {
		if got := store.Allows(id, repository, tc.credential); got != tc.want || store.Allows(id, "elsewhere.test/ours", tc.credential) {
			t.Errorf("%s: admitted %t", name, got)
		}
	}
	if got := store.Contents().Intents; len(got) != 1 || got[0].Image != "registry.test/app:1" || got[0].Handler != "kata" || !got[0].WasPreloaded("sha256:00") {
		t.Errorf("intents: %+v", got)
	}
}

func TestReadsWhichImagesWerePreloaded(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v1-preloaded")); err != nil {
		t.Fatal(err)
	}
	store := NewStore(dir, "later")
	if err := store.Load(t.Context()); err != nil {
		t.Fatal(err)
	}
	if pulled, _ := store.Lookup("sha256:01"); pulled || !store.Allows("sha256:01", "registry.test/app", Credential{}) {
		t.Errorf("records: %+v", store.Contents().Records)
	}
	if got := store.Contents().Intents; len(got) != 1 || !got[0].WasPreloaded("sha256:02") || got[0].WasPreloaded("sha256:03") {
		t.Errorf("intents: %+v", got)
	}
}

func TestTheOldestOwnerIsDropped(t *testing.T) {
	var access Access
	for i := range maxOwners + 1 {
		access = access.With(Access{Accounts: []Owner{{UID: types.UID(fmt.Sprint(i))}}})
	}
	if len(access.Accounts) != maxOwners || access.Accounts[0].UID != "1" {
		t.Errorf("%d accounts, the first of them %s", len(access.Accounts), access.Accounts[0].UID)
	}
}
