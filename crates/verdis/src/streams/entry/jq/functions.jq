# jq has IN, and jaq does not. The others replace jaq's own, so that they take numeric text as a
# number, as the operators do. A definition sees only those before it.
def IN(s): . as $x | any(s; _equals(.; $x));
def IN(src; s): any(_equals(src; s); .);

def _indices($x): indices($x);
def indices($x):
  if isarray and ($x | isarray | not) then [range(length) as $at | select(_equals(.[$at]; $x)) | $at]
  else _indices($x) end;
def index($x): indices($x)[0];
def rindex($x): indices($x)[-1];

def _contains($x): contains($x);
def contains($x):
  if isarray and ($x | isarray) then
    . as $all | all($x[]; . as $one | any($all[]; _equals(.; $one) or _contains($one)))
  else _contains($x) end;
def inside(xs): . as $x | xs | contains($x);

def add: reduce .[] as $x (null; _plus(.; $x));
def min: min_by(_number);
def max: max_by(_number);
def sort: sort_by(_number);
def abs: _number | if isnumber | not then floor elif . < 0 then - . end;
def _floor: floor;
def floor: _number | _floor;
def _ceil: ceil;
def ceil: _number | _ceil;
def _round: round;
def round: _number | _round;
