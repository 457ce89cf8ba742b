from socrates_fast.class_names import column_order as column_order  # MOVED
