# Wide and deep on census income. A tenth of the training file picks the best step; the test file only gives the score.
model_dir: ../runs/census

run_config: {tf_random_seed: 7, num_cores: 1, save_checkpoints_steps: 1000, keep_checkpoint_max: 3}

estimator:
  type: DNNLinearCombinedClassifier
  linear_feature_columns:  # A bare name has its columns inferred: a vocabulary for text, buckets for numbers.
    - education
    - hours_per_week
    - marital_status
    - native_country
    - occupation
    - relationship
    - workclass
    - &age {type: bucketized_column, source_column: age, boundaries: [22, 25, 28, 31, 35, 40, 45, 50, 55, 62, 70]}
    # Few amounts occur, and each says much, so each gets a weight of its own.
    - &gain {type: categorical_column_with_hash_bucket, key: capital_gain, hash_bucket_size: 10000, dtype: int64}
    - &loss {type: categorical_column_with_hash_bucket, key: capital_loss, hash_bucket_size: 10000, dtype: int64}
    - {type: crossed_column, keys: [education, occupation], hash_bucket_size: 1000}
    - {type: crossed_column, keys: [*age, marital_status], hash_bucket_size: 1000}
  linear_optimizer: {type: Ftrl, learning_rate: 0.2}
  dnn_feature_columns:
    - age
    - capital_gain
    - capital_loss
    - education_num
    - hours_per_week
    - marital_status
    - occupation
    - relationship
    - workclass
    - {type: embedding_column, categorical_column: *gain, dimension: 4}
    - {type: embedding_column, categorical_column: *loss, dimension: 4}
  dnn_hidden_units: [64, 32]
  dnn_dropout: 0.2
  dnn_optimizer: {type: Adam, learning_rate: 1e-3}

train:
  input: &training
    type: csv
    path: ../examples/data/adult.data.gz
    names: &names [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship, race,
                   sex, capital_gain, capital_loss, hours_per_week, native_country, income]
    label: income
    split: [0, 0.9]
  max_steps: 20000

eval:
  input: {type: csv, path: ../examples/data/adult.test.gz, names: *names, label: income, skip_rows: 1, label_suffix: .}

monitors:
  - type: ValidationMonitor
    input: {<<: *training, split: [0.9, 1], batch_size: 4096}
    every_n_steps: 250
    early_stopping_rounds: 1500
